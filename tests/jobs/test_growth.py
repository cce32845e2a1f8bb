"""Sites join and images are added."""

import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clients.site import SiteClient
from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.acceptance import next_version
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.data.site_store import SiteStore
from tests.support.helpers import (
    do,
    edit,
    here,
    model_bytes,
    noise,
    quiet,
    snapshot,
    tiny,
    with_rows,
)
from tests.support.study import GRAZ, MARY, ZURICH, Study, pixels_of

pytestmark = pytest.mark.usefixtures("brief_audit")
FROZEN = ("model.freeze=true", "train.strategy=ridge", "marker.sites=[]")


def test_new_data_is_refused_until_it_is_accepted_and_an_unused_site_is_named(study, seen, command):
    files = study.add_site("Linz")
    status, _, err = command(
        "train-more", study.run, "--to-round", 3, "--set", "compute.backend=local", "--insist"
    )
    assert status == 0 and "no sites of this run: Linz" in err and "--accept-new-data" in err
    files += study.add(GRAZ, f"p{study.trained}", "new")
    before = snapshot(study.run)
    with pytest.raises(InputError, match=r"(?s)--accept-new-data.*Graz: 1 image new"):
        api.train_more(study.run, to_round=4)
    assert snapshot(study.run) == before and not seen & set(map(pixels_of, files))

    summary, _ = study.grow(to_round=4)
    assert [site.name for site in summary.sites] == [GRAZ, "Linz", MARY, ZURICH]
    assert (summary.further[-1].joined, summary.further[-1].changed) == (["Linz"], [GRAZ])
    splits = study.splits()
    assert {pixels_of(file) in seen for file in files if splits[str(file)][1] == "train"} == {True}
    assert {pixels_of(file) in seen for file in files if splits[str(file)][1] != "train"} == {False}
    before = snapshot(study.run)
    study.grow(to_round=4)
    assert snapshot(study.run) == before and api.verify(study.run)


def test_old_images_keep_their_split_their_marker_and_their_noise(tmp_path, monkeypatch):
    lessons, as_trained = {}, SiteClient.as_trained

    def spy(client, rows):
        every = np.arange(len(client.site.train))
        for row, image in enumerate(as_trained(client, every)):
            lesson = image.tobytes(), client._training_labels[row]
            lessons.setdefault(client.site.train.images[row].tobytes(), set()).add(lesson)
        return as_trained(client, rows)

    monkeypatch.setattr(SiteClient, "as_trained", spy)
    study = Study(tmp_path, "canary.noise=0.2", "canary.twins=0.3")
    before = study.splits()
    for patient in range(8):  # their names sort before the old ones
        study.add(GRAZ, f"new{patient}", f"0-{patient}")
    (of_held_out,) = study.add(GRAZ, f"p{study.held_out}", "0-held-out")
    study.delete(study.trained)
    study.grow()
    after = study.splits()
    assert len(before.keys() - after.keys()) == 2 and all(
        after[path] == before[path] for path in after.keys() & before
    )
    assert after[str(of_held_out)] == (GRAZ, "test") and len(after) == len(before) + 7
    assert len(lessons) > sum(split == "train" for _, split in before.values())
    assert all(len(taught) == 1 for taught in lessons.values())


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.sets(st.integers(0, 89), max_size=6), st.lists(st.integers(0, 60), max_size=6)),
        max_size=3,
    )
)
def test_no_sequence_of_deletions_and_additions_moves_an_image_or_divides_a_patient(study, steps):
    original, options = study.table.read_text(), tiny(*study.settings)
    site_registry, known = RunFolder(study.run).timeline().site_registry(), {}
    try:
        for number, (deleted, patients) in enumerate([((), ()), *steps]):
            names = tuple(f"images/{row:02}.png" for row in deleted)
            edit(
                study.table, with_rows(lambda rows, names=names: [r for r in rows if not r.startswith(names)])
            )
            for patient in patients:
                study.add((GRAZ, MARY, ZURICH)[patient % 3], f"p{patient}", f"{number}-{patient}")
            table = next_version(
                prepare(Assignment(options.data, options.sites, site_registry, quiet), quiet), number
            )
            SiteStore(site_registry.folder).save(table.version, table)
            site_registry = site_registry.model_copy(update={"versions": {GRAZ: table.version}})
            assignment = Assignment(options.data, options.sites, site_registry, quiet)
            assert not any(prepare(assignment, quiet).sites.changes.values())
            dataset = assignment.dataset
            for row, source in enumerate(dataset.sources):
                split, position = (
                    assignment.split_of[row],
                    table.entries["position"][assignment.entry_of[row]],
                )
                assert known.setdefault(source, (split, position)) == (split, position)
                assert known.setdefault(dataset.group_names[dataset.groups[row]], split) == split
    finally:
        study.table.write_text(original)


def test_a_retrain_replays_who_was_there_when(study, tmp_path):
    """It must be the model of a consortium that never had the removed site, and grew in the same way."""
    twin = shutil.copytree(study.table.parent, tmp_path / "twin") / "labels.csv"
    edit(twin, with_rows(lambda rows: [row for row in rows if ZURICH not in row]))
    do("train", never := tmp_path / "never", *study.settings, f"data.path={twin}", "marker.sites=[]", nodes=2)
    do("train", run := tmp_path / "had", *study.settings, "marker.sites=[]")
    study.add_site("Linz")
    study.add(GRAZ, f"p{study.trained}", "new")
    shutil.copytree(study.table.parent, twin.parent, dirs_exist_ok=True)
    edit(twin, with_rows(lambda rows: [row for row in rows if ZURICH not in row]))
    for folder in (never, run):
        here(api.train_more, folder, to_round=4, accept_new_data=True, insist=True)
    summary, grid = here(api.unlearn, run, site=ZURICH, method="retrain", insist=True)
    assert model_bytes(run) == model_bytes(never) and summary.rows[-1].basis == "exact"
    assert sum(each.client == "TrainClient" for each in grid.exchanges) == 2 * 2 + 2 * 3
    assert here(api.audit, run, retrains=1)[0].rows[1].role == "reference"


def test_a_retrain_skips_the_rounds_of_which_no_site_is_left(study):
    study.add_site("Linz")
    study.grow()
    _, grid = study.unlearn(site=[GRAZ, MARY, ZURICH], method="retrain")
    assert sum(each.client == "TrainClient" for each in grid.exchanges) == 1
    assert RunFolder(study.run).sums_of(RunFolder(study.run).latest().checkpoint)


def test_the_ledger_stays_open_for_a_site_that_has_joined(study):
    study.unlearn(site=MARY, method="auto")
    api.purge(study.run)
    study.add_site("Linz")
    study.grow()
    run = RunFolder(study.run)
    sums, current = run.sums_of(run.timeline().latest_model()), run.current_model()
    added = sums.summed_update("Linz")["fc.weight"]
    summary, grid = study.unlearn(site="Linz", method="auto")
    assert summary.requests[-1].method == "ledger" and added.any()
    first = next(each for each in grid.exchanges if each.client == "RecalibrateClient")
    np.testing.assert_allclose(first.arrays["model"]["fc.weight"], current["fc.weight"] - added, atol=1e-7)
    assert here(api.audit, study.run, site=MARY)[0].forgotten == MARY


def test_a_solved_head_just_adds_the_new_sums(clinic, tmp_path):
    study = Study(tmp_path / "frozen", *FROZEN)
    with pytest.raises(InputError, match="give --accept-new-data"):
        api.train_more(study.run, to_round=2)
    study.add_site("Linz")
    _, grid = study.grow(to_round=None)
    do("train", whole := tmp_path / "whole", *study.settings, nodes=4)
    assert model_bytes(study.run) == model_bytes(whole) != model_bytes(study.run / "origin")
    assert sum(each.kind == "train" for each in grid.exchanges) == 1 and api.verify(study.run).identical
    assert len(study.grow(to_round=None)[0].further) == 1

    study.unlearn(site="Linz", method="exact")
    assert model_bytes(study.run) == model_bytes(study.run / "origin") and api.verify(study.run).identical


def test_generated_sites_take_new_images_and_lose_deleted_ones(tmp_path):
    for number in range(90):
        noise(tmp_path / "data" / "ab"[number % 2] / f"{number}.png", number)
    run, data = tmp_path / "run", ("data.format=folder", f"data.path={tmp_path / 'data'}", "sites.split=iid")
    do("run", run, *data, "unlearn.method=finetune", "unlearn.insist=true")
    before = {image.path: image for image in api.partition(run, progress=False)}
    (tmp_path / "data" / "a" / "0.png").unlink()
    new = [str(noise(tmp_path / "data" / "a" / f"new-{number}.png", 100 + number)) for number in range(12)]
    here(api.train_more, run, to_round=3, accept_new_data=True, insist=True)
    after = {image.path: image for image in api.partition(run, progress=False)}
    assert all(after[path] == image for path, image in before.items() if not path.endswith("/0.png"))
    assert {after[path].site for path in new} == {"site-2", "site-3"}


def test_an_interrupted_growth_resumes_and_starts_afresh_on_other_data(study, tmp_path):
    study.add_site("Linz")
    twin = shutil.copytree(study.run, tmp_path / "twin")
    for name in ("first", "second"):
        study.add(GRAZ, f"p{study.trained}", name)
        with pytest.raises(JobError, match="No reply"):
            study.grow(to_round=4, tamper=lambda e: None if e.config.get("server-round") == 2 else e.reply)
    assert len(api.status(study.run).sites) == 3
    _, grid = study.grow(to_round=4)
    here(api.train_more, twin, to_round=4, accept_new_data=True, insist=True)
    assert model_bytes(study.run) == model_bytes(twin)
    assert sum(each.client == "TrainClient" for each in grid.exchanges) == 4


@pytest.mark.parametrize(
    ("label", "words"),
    [("benign", r"(?s)Cannot read 1 of the new images.*new\.png"), ("other", r"classes \(other\)")],
)
def test_bad_new_images_are_refused(study, label, words):
    (file,) = study.add(GRAZ, "new", "new", label=label)
    file.write_text("no image")
    with pytest.raises(InputError, match=words):
        study.grow()
    assert not api.status(study.run).further


def test_renamed_files_are_the_same_images(study):
    for file in study.files(study.trained):
        file.rename(file.with_stem(f"z{file.stem}"))
        edit(study.table, lambda text, name=file.name: text.replace(f"/{name}", f"/z{name}"))
    assert here(api.train_more, study.run, to_round=3, insist=True)[0].further[0].changed == []
