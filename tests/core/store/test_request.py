"""A request's record, the guard against collapse, redoing, and purge."""

import hashlib
import io
import json
import shutil
import sys

import numpy as np
import pytest

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs import promotion
from iff_fcu_app.jobs.planning.run_settings import request_settings
from tests.support.helpers import CLINICS, TINY, do, model_bytes, of_clinic, open_sites, snapshot, tiny

pytestmark = pytest.mark.usefixtures("brief_audit")


def states(run):
    return [(request.method, request.state) for request in api.status(run).requests]


def test_the_record(origin, trained):
    do("unlearn", trained, "unlearn.reference=DPO/17 <a>", "unlearn.method=fcu")
    first = model_bytes(trained)
    settings = request_settings(RunFolder(trained), ["unlearn.site=site-2"])
    do("unlearn", trained, "unlearn.site=site-2")
    one, two = (json.loads(request.record.read_text()) for request in api.status(trained).requests)
    assert (one["site"], one["method"], one["reference"]) == ("site-1", "fcu", "DPO/17 <a>")
    assert two["reference"] == settings.unlearn.reference == ""
    hashes = [
        hashlib.sha256(each).hexdigest() for each in (model_bytes(origin), first, first, model_bytes(trained))
    ]
    assert [record[key] for record in (one, two) for key in ("model_before", "model_after")] == hashes
    assert (
        one["received"] <= one["served"] <= one["audit"]["time"] and one["settings"]["unlearn"]["steps"] == 3
    )
    with pytest.raises(InputError, match="on record with the reference 'DPO/17 <a>'"):
        api.unlearn(trained, site="site-1", reference='another "one"\n')


def test_a_collapsed_model_is_withheld_unless_the_operator_insists(tmp_path):
    settings = ("sites.split=iid", "data.max-images=600", "train.local-steps=25", "train.rounds=4")
    ruin = (*settings, "unlearn.learning-rate=1", "unlearn.steps=12", "recover.rounds=0")
    do("train", tmp_path, *settings)
    before = model_bytes(tmp_path)
    with pytest.raises(JobError, match=r"collapsed.*fell from.*--insist"):
        do("unlearn", tmp_path, *ruin)
    assert model_bytes(tmp_path) == before and not api.status(tmp_path).sites[0].removed
    with pytest.raises(InputError, match="request for site-1 has not finished"):
        api.unlearn(tmp_path, site="site-2")

    do("unlearn", tmp_path, *settings, "unlearn.method=finetune")
    sound = model_bytes(tmp_path)
    with pytest.raises(JobError, match="collapsed"):
        do("unlearn", tmp_path, *ruin)
    assert model_bytes(tmp_path) == sound != before
    assert states(tmp_path) == [("iff-fcu", "withheld"), ("finetune", "served"), ("iff-fcu", "withheld")]

    grid = do("unlearn", tmp_path, *ruin, "unlearn.insist=true")
    assert not any(exchange.client == "IffFcuClient" for exchange in grid.exchanges)
    summary = api.status(tmp_path)
    assert (
        model_bytes(tmp_path) != sound
        and summary.requests[-1].collapse
        and summary.audit.verdict == "damaged"
    )


def test_a_redone_request_starts_from_origin_and_keeps_the_first_record(origin, trained, tmp_path):
    do("unlearn", trained, "unlearn.reference=17", "unlearn.steps=5")
    first, record = model_bytes(trained), (trained / "requests/0001/request.json").read_bytes()
    run = RunFolder(trained)
    assert request_settings(run, ["unlearn.tau=1"]).unlearn.steps == 5
    assert request_settings(run, ["unlearn.method=fcu"]).unlearn.steps == 3
    with pytest.raises(JobError):
        do("unlearn", trained, "unlearn.method=fcu", tamper=lambda e: None if e.kind == "train" else e.reply)
    assert model_bytes(trained) == first and api.status(trained).sites[0].removed

    for folder in (trained, twin := shutil.copytree(origin, tmp_path / "twin")):
        do("unlearn", folder, "unlearn.method=finetune")
    assert model_bytes(trained) == model_bytes(twin)
    assert states(trained) == [("iff-fcu", "replaced"), ("finetune", "served")]
    assert (trained / "requests/0001/request.json").read_bytes() == record
    assert api.status(trained).requests[1].reference == "17"


def test_a_job_that_dies_after_publishing_is_finished_by_repeating_it(trained, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(promotion, "now", lambda: next(iter(())))
        do("unlearn", trained)
    assert states(trained) == [("iff-fcu", "open")]
    do("unlearn", trained)
    assert states(trained) == [("iff-fcu", "served")]


def test_purge_leaves_no_earlier_model_and_no_cached_image(clinic, tmp_path, monkeypatch):
    monkeypatch.setenv("IFF_FCU_CACHE", str(cache := tmp_path / "cache"))
    run, settings = tmp_path / "run", of_clinic(clinic)
    sites = [[image.tobytes() for image in site.train.images] for site in open_sites(tiny(*settings))]
    api.inspect(overrides=[*TINY, *settings, "sites.split=iid"])  # the same images, dealt otherwise
    do("run", run, *settings, "audit.retrains=1")
    do("unlearn", run, *settings, "unlearn.method=fcu")
    do("unlearn", run, *settings, f"unlearn.site={CLINICS[1]}")
    shutil.rmtree(clinic.parent)
    current, listed, before = model_bytes(run), api.status(run).leftovers, snapshot(tmp_path)

    assert api.purge(run).leftovers == []
    after = snapshot(tmp_path)
    deleted = [name for name in before.keys() - after.keys() if "chain/files-" not in name]
    assert sum(len(before[name]) for name in deleted) == sum(each.bytes for each in listed)
    assert sorted(str(file.relative_to(run)) for file in run.rglob("*.safetensors")) == [
        "initial.safetensors",
        "model.safetensors",
        f"requests/0003/history/sums/{RunFolder(run).history._file('sums', CLINICS[2]).name}",
        "requests/0003/model.safetensors",
    ]
    cached = b"".join(snapshot(cache).values())
    assert [np.mean([image in cached for image in site]) for site in sites] == [0, 0, 1]
    summary = api.status(run)
    assert model_bytes(run) == current and [r.purged for r in summary.requests] == [False, True, True]
    assert summary.audit and len(summary.rows) == 2


def test_after_a_purge_nothing_is_redone_but_audits_and_other_requests_go_on(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("IFF_FCU_CACHE", str(tmp_path / "cache"))
    do("run", trained, "audit.retrains=1")
    retrains = snapshot(trained / "retrains")
    api.purge(trained)
    assert snapshot(trained / "retrains") == retrains  # they never saw the site
    with pytest.raises(InputError, match="purged since, so that cannot be redone"):
        api.unlearn(trained, site="site-1", method="fcu")
    do("audit", trained, "audit.retrains=2")
    summary = api.status(trained)
    assert (summary.audit.retrains, summary.audit.site_answered, summary.leftovers) == (2, False, [])
    do("unlearn", trained, "unlearn.site=site-2")
    assert api.status(trained).audit.site_answered


def test_an_imported_checkpoint_is_listed_but_not_deleted(origin, tmp_path):
    checkpoint = shutil.copy(origin / "model.safetensors", tmp_path / "a.safetensors")
    do("run", tmp_path / "run", f"model.checkpoint={checkpoint}")
    assert [(each.path, each.kind) for each in api.purge(tmp_path / "run").leftovers] == [
        (checkpoint, "checkpoint")
    ]


@pytest.mark.parametrize(
    ("answer", "flags", "deleted"),
    [("", [], False), ("n\n", [], False), ("Y\n", [], True), ("", ["--yes"], True)],
)
def test_purge_asks_first(command, trained, monkeypatch, answer, flags, deleted):
    do("unlearn", trained)
    earlier = trained / "origin" / "model.safetensors"
    assert str(earlier) in command("status", trained)[1]
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    status, _, err = command("purge", trained, *flags)
    assert str(earlier) in err and (status, earlier.exists()) == ((0, False) if deleted else (2, True))


def test_a_swapped_model_gets_no_verdict(origin, trained):
    do("unlearn", trained)
    assert api.status(trained).warning is None
    shutil.copy(origin / "model.safetensors", trained)
    for attempt in (api.audit, api.purge, lambda run: api.unlearn(run, site="site-1")):
        with pytest.raises(InputError, match=r"not the model on record.*requests/0001"):
            attempt(trained)
    assert "not the model on record" in api.report(trained).read_text()


def test_purge_takes_skipped_names_away_and_images_that_come_back_are_noticed(clinic, tmp_path, monkeypatch):
    monkeypatch.setenv("IFF_FCU_CACHE", str(tmp_path / "cache"))
    run, settings = tmp_path / "run", (*of_clinic(clinic), "data.skip-unreadable=true")
    (clinic.parent / "images" / "00.png").unlink()
    do("run", run, *settings)
    assert api.purge(run).sites[0].skipped == 1 and "00.png" not in (run / "manifest.json").read_text()
    api.inspect(overrides=[*TINY, *settings, "sites.split=iid", "sites.count=2"])
    leftovers = api.status(run).leftovers
    assert [each.kind for each in leftovers] == ["cache"] * 3 and leftovers[
        -1
    ].path.name == "contact-sheet.png"
