"""`compare` for classes, patients and shares, with other partitions, metrics and names."""

import csv
import json
from unittest import mock

import numpy as np
import pytest
import torch

from iff_fcu_app import api
from iff_fcu_app.core.messages import header_of
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support import plain
from tests.support.helpers import (
    ROOT,
    do,
    here,
    interrupt,
    model_bytes,
    of_clinic,
    open_sites,
    snapshot,
    tiny,
)

SCORES = {"accuracy", "macro_f1", "error_retain", "error_forget", "accuracy_forgotten", "accuracy_retained"}
ENTROPY = f"{ROOT}/examples/metrics.py:entropy"


@pytest.fixture(autouse=True)
def no_page():
    with (
        mock.patch("iff_fcu_app.jobs.comparison_files.write_report"),
        mock.patch("iff_fcu_app.jobs.dispatch.refresh_report"),
    ):
        yield


def test_a_class_row_is_what_the_request_gives(trained):
    before = snapshot(trained)
    comparison, _ = here(api.compare, trained, classes="3", methods=["auto", "upga"])
    assert before.items() <= snapshot(trained).items() and comparison.sites == ["class 3"]
    origin, reference, auto, upga = comparison.rows
    assert upga.status == "skipped" and reference.accuracy_forgotten == 0 and reference.basis == "exact"
    assert "Forgotten acc. & Retained acc." in comparison.files[2].read_text()

    # A request that is cut short takes the parts' first names, and another trial must still find its scores.
    interrupt("unlearn", trained, "unlearn.site=", "unlearn.classes=[3]", at=lambda e: e.kind == "train")
    assert here(api.compare, trained, classes="3", methods="scratch")[0].rows[0].accuracy == origin.accuracy

    summary, _ = here(api.unlearn, trained, classes="3", method="auto", insist=True)
    for row, served in zip((origin, auto), summary.rows, strict=True):
        assert row.model_dump(include=SCORES) == served.model_dump(include=SCORES)
    (trial,) = trained.glob("origin/trials/auto-*")
    assert model_bytes(trial) == model_bytes(trained)
    with pytest.raises(api.InputError, match="No remaining site has an image of the class 3"):
        here(api.compare, trained, classes="3", methods="finetune")


def test_a_patient_is_named_to_one_site_and_stored_nowhere_and_a_purge_finds_the_retrains(clinic, tmp_path):
    do("train", run := tmp_path / "run", *of_clinic(clinic))
    trained_on = [
        image.path
        for image in api.partition(run, progress=False)
        if (image.site, image.split) == ("Graz", "train")
    ]
    first, second = (f"p{int(path[-6:-4]) // 2}" for path in (trained_on[0], trained_on[-1]))
    comparison, grid = here(api.compare, run, sites="Graz", patients=first, methods="finetune")
    assert comparison.sites == ["1 patient at Graz"] and comparison.forget_images == 2
    told = [
        each.client
        for each in grid.exchanges
        if f'"{first}"' in f"{each.config} {header_of(each.call).model_dump_json()}"
    ]
    assert told == ["ForgetSetClient"] and f'"{first}"'.encode() not in b"".join(snapshot(run).values())
    assert "The scores are hidden" in api.report(run).read_text()

    # That comparison's retrain has trained on the second patient.
    here(api.unlearn, run, site="Graz", patients=second, method="finetune", insist=True)
    with mock.patch("iff_fcu_app.data.site_purge._clean"):  # other tests share the cache
        api.purge(run)
    assert all(file.is_relative_to(run / "requests") for file in run.glob("*/**/model.safetensors"))
    with pytest.raises(api.InputError, match="nothing to compare"):
        here(api.compare, run, sites="Graz", patients=second, methods="finetune")


def test_a_share_leaves_every_site_and_each_seed_has_a_partition_of_its_own(trained, tmp_path):
    arguments = {"share": 0.25, "methods": "retrain", "seeds": [0, 4], "vary_partition": True}
    comparison, _ = here(api.compare, trained, **arguments)
    assert [row.runs for row in comparison.rows] == [2, 2, 2] and comparison.retrains == 1
    assert "each with its own partition" in comparison.files[1].read_text()

    do("train", other := tmp_path / "other", "seed=4", "sites.seed=4")
    (inner,) = trained.glob("origin/origins/*")
    assert model_bytes(inner) == model_bytes(other)
    assert RunFolder(inner).manifest().sites != RunFolder(trained).manifest().sites
    for run in (trained, inner):
        (scores,) = run.glob("origin/trials/before-*/result.json")
        evaluation = json.loads(scores.read_text())["evaluation"]
        for site, record in RunFolder(run).manifest().sites.items():
            sizes = [np.sum(evaluation[name]["train"]) for name in (f"{site} (part 1)", site)]
            assert sizes == [round(0.25 * record.train_size), record.train_size - sizes[0]]
    assert not here(api.compare, trained, **arguments)[1].exchanges


def test_with_a_frozen_backbone_partitions_vary_and_no_trial_leaves_sums_without_its_part(tmp_path):
    do("train", tmp_path, "model.freeze=true", "train.strategy=ridge")
    sums = snapshot(tmp_path / "sums")
    arguments = {"share": 0.25, "methods": "exact", "seeds": [0, 1], "vary_partition": True}
    _, reference, exact = here(api.compare, tmp_path, **arguments)[0].rows
    assert exact.runs == 2 and exact.model_dump(include=SCORES) == reference.model_dump(include=SCORES)
    assert snapshot(tmp_path / "sums") == sums and len(list(tmp_path.glob("origin/origins/*/sums/*"))) == 3


def test_the_new_columns_are_the_audits_figures_the_counted_images_and_the_users_metric(tmp_path):
    settings = ("canary.noise=0.5", "canary.twins=0.3", "sites.split=iid", "audit.min-count=5")
    do("train", tmp_path, *settings)
    arguments = {"sites": "site-1", "methods": "finetune", "overrides": ["recover.rounds=1"]}
    plain_comparison, _ = here(api.compare, tmp_path, **arguments)
    comparison, grid = here(api.compare, tmp_path, **arguments, metrics=ENTROPY)
    assert comparison.name == plain_comparison.name and not any(
        each.kind == "train" for each in grid.exchanges
    )
    origin, reference, row = comparison.rows

    (trial,) = tmp_path.glob("origin/trials/finetune-*")
    checks = {
        each["name"]: each
        for each in json.loads((trial / "trial.json").read_text())["audit"]["checks"]
        if each["state"] == "served"
    }
    for name in ("membership", "noise", "twins"):
        assert [origin.figure(name), row.figure(name)] == pytest.approx(
            [checks[name]["before"], checks[name]["candidate"]]
        )
    assert [reference.membership] == pytest.approx(checks["membership"]["retrains"])

    sites, model = open_sites(tiny(*settings)), plain.load(tmp_path, trial / "model.safetensors").eval()

    def answers(split, at):
        images = np.concatenate([site.splits[split].images for site in at])
        with torch.no_grad():
            return model(plain.normalise(tmp_path, images)).double().softmax(1).numpy()

    labels = np.concatenate([site.splits["validation"].labels for site in sites[1:]])
    assert row.validation_accuracy == pytest.approx(
        100 * np.mean(answers("validation", sites[1:]).argmax(1) == labels)
    )
    expected = {"entropy": answers("test", sites[1:]), "entropy_forget": answers("train", sites[:1])}
    assert row.metrics == pytest.approx({key: -(p * np.log(p)).sum(1).mean() for key, p in expected.items()})
    # Two sites take two steps of 16 images. They also validate, and run two recalibrations of two batches.
    assert row.compute == pytest.approx(2 * 2 * 16 + (len(labels) + 2 * 2 * 2 * 16) / 3, abs=0.01)
    records = list(csv.DictReader(comparison.files[0].read_text().splitlines()))
    assert float(records[2]["entropy"]) == row.metrics["entropy"] and float(records[0]["compute"]) > 0


def test_no_comparison_overwrites_another(trained):
    def name(site, **keywords):
        return here(api.compare, trained, sites=site, methods="scratch", retrains=0, **keywords)[0].name

    assert [name("site-1"), name("site-2"), name("site-1"), name("site-2", name="table-3")] == [
        "compare",
        "compare-2",
        "compare",
        "table-3",
    ]
    assert json.loads((trained / "tables/compare.json").read_text())["sites"] == ["site-1"]
    with pytest.raises(api.InputError, match="Another comparison is called 'table-3'"):
        name("site-3", name="table-3")
    assert len(list(trained.glob("origin/trials/*"))) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--class", "11"], "Unknown class '11'"),
        (["--patient", "7"], "Name that with --site"),
        (["--site", "site-1", "--patient", "7"], "knows no patients"),
        (["--share", "0"], "removes nothing"),
        (["--share", "10"], "at most 0.9"),
        (["--share", "0.1", "--class", "3"], "--share draws the images itself"),
        (["--site", "site-1", "--patient", "7", "--vary-partition"], "would move to other sites"),
        (["--name", "../table"], "names the table's files"),
        (["--metric", "entropy"], "my_file.py:name"),
        (["--metric", f"{ENTROPY}x"], "no function or class 'entropyx'"),
        (["--metric", "mine.py:accuracy"], "a column 'accuracy' already"),
    ],
)
def test_bad_input_is_refused_before_any_work(command, mine, trained, arguments, words):
    mine("def accuracy(logits, labels): return 0")
    before = snapshot(trained)
    status, out, err = command("compare", trained, "--method", "finetune", *arguments)
    assert (status, out) == (2, "") and words in err and snapshot(trained) == before, err
