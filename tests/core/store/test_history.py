"""The history of the sites' updates, and the public split."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from iff_fcu_app import api
from iff_fcu_app.core.config_io import PRESETS, load_settings
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.store import history
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.ml.tasks import objective
from tests.conftest import FULL_WIDTH
from tests.support.helpers import EQUIPPED, assign, do, model_bytes, of_clinic, snapshot, tiny
from tests.support.records import sign_again

SITES = ("site-1", "site-2", "site-3")


def test_the_sums_add_up_to_the_training_and_the_size_is_stated(command, tmp_path, monkeypatch):
    monkeypatch.setattr(objective, "SMALL_RESNET_SHAPE", FULL_WIDTH)  # beside which the buffers are slight
    do("train", tmp_path / "run", *EQUIPPED)
    run = RunFolder(tmp_path / "run")
    initial, final, sums = (
        run.initial_weights(),
        run.origin.model(),
        [run.history.summed_update(s) for s in SITES],
    )
    assert sums[0].keys() == {name for name in final if "running" not in name and "tracked" not in name}
    for name in sums[0]:
        np.testing.assert_allclose(initial[name] + sum(each[name] for each in sums), final[name], atol=1e-6)
    size = sum(map(len, snapshot(run.history.folder).values()))
    assert (
        api.status(run.path).history_bytes == size == pytest.approx(9 * len(model_bytes(run.path)), rel=0.02)
    )
    assert f"History of the sites' updates: {size / 1e6:.1f} MB" in command("status", run.path)[1]


@pytest.mark.parametrize("dies_in", [1, 3, 4])
def test_a_round_that_dies_before_its_checkpoint_is_counted_once(training, tmp_path, monkeypatch, dies_in):
    def save(self, weights, progress, metrics=None, original=CheckpointFolder.save):
        if progress.rounds == dies_in:
            raise StopIteration
        original(self, weights, progress, metrics)

    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(CheckpointFolder, "save", save)
        do("train", tmp_path, *EQUIPPED)
    do("train", tmp_path, *EQUIPPED)
    assert snapshot(RunFolder(tmp_path).history.folder) == snapshot(RunFolder(training[0]).history.folder)


LONG = ("train.rounds=7", "train.local-steps=1")


@pytest.fixture(scope="module")
def written_every_round(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    do("train", folder, *LONG)
    return RunFolder(folder)


@pytest.fixture
def checkpointed(monkeypatch):
    """Makes every model count as large, and lists the rounds that get a checkpoint."""
    rounds = []

    def save(self, weights, progress, state=b"", original=CheckpointFolder.save):
        rounds.append(progress.rounds)
        original(self, weights, progress, state)

    monkeypatch.setattr(history, "LARGE_MODEL", 0)
    monkeypatch.setattr(CheckpointFolder, "save", save)
    return rounds


def assert_same_training(folder, other):
    assert model_bytes(folder) == model_bytes(other.path)
    assert snapshot(RunFolder(folder).history.folder) == snapshot(other.history.folder)
    assert [line["round"] for line in RunFolder(folder).origin.log()] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(("seconds", "rounds"), [(600, [0, 5, 7]), (0, [0, 1, 2, 3, 4, 5, 6, 7])])
def test_a_large_model_is_written_every_fifth_round_unless_the_rounds_are_slow(
    written_every_round, checkpointed, tmp_path, monkeypatch, seconds, rounds
):
    folders = []

    def write(path, weights, original=history.write_with_checksum):
        folders.append(path.parent.name)
        original(path, weights)

    monkeypatch.setattr(history, "write_with_checksum", write)
    monkeypatch.setattr(history, "SECONDS_IN_MEMORY", seconds)
    do("train", tmp_path, *LONG)
    assert checkpointed == rounds
    assert [name for name in folders if "sums" in name] == [f"sums-{n}" for n in rounds for _ in SITES]
    assert_same_training(tmp_path, written_every_round)


def test_a_failing_site_costs_a_large_model_no_round(written_every_round, checkpointed, tmp_path):
    log = RunFolder(tmp_path).origin.log
    with pytest.raises(JobError):
        do("train", tmp_path, *LONG, tamper=lambda e: None if len(log()) == 3 else e.reply)
    assert api.status(tmp_path).training.rounds_done == 3
    do("train", tmp_path, *LONG)
    assert checkpointed == [0, 3, 7]
    assert_same_training(tmp_path, written_every_round)


# In turn: a first update, a sum of round 5, and the norms and a sum of the last round.
@pytest.mark.parametrize("dies_at", ["first", "sums-5", "7.safetensors", "sums-7"])
def test_a_large_model_resumes_from_a_death_amid_its_history(
    written_every_round, checkpointed, tmp_path, monkeypatch, dies_at
):
    def write(path, weights, original=history.write_with_checksum):
        original(path, weights)
        if dies_at in path.parts:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(history, "write_with_checksum", write)
        do("train", tmp_path, *LONG)
    assert api.status(tmp_path).training.rounds_done == (5 if "7" in dies_at else 0)
    do("train", tmp_path, *LONG)
    assert_same_training(tmp_path, written_every_round)


def test_a_large_model_has_the_same_sums_after_an_automatic_recovery(
    written_every_round, tmp_path, monkeypatch
):
    small, large = (shutil.copytree(written_every_round.path, tmp_path / name) for name in ("small", "large"))
    ledger = (*LONG, "unlearn.method=ledger", "recover.rounds=auto")
    do("unlearn", small, *ledger)
    monkeypatch.setattr(history, "LARGE_MODEL", 0)
    do("unlearn", large, *ledger)
    assert model_bytes(large) == model_bytes(small)
    sums = snapshot(large / "requests/0001/history")
    assert len(sums) == 2 and sums == snapshot(small / "requests/0001/history")


def test_without_it_the_model_is_the_same_and_a_full_disk_names_that_remedy(origin, tmp_path, monkeypatch):
    do("train", tmp_path / "run", "train.history=false")
    assert (
        model_bytes(tmp_path / "run") == model_bytes(origin)
        and api.status(tmp_path / "run").history_bytes == 0
    )
    monkeypatch.setattr(objective, "SMALL_RESNET_SHAPE", FULL_WIDTH)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**7))
    with pytest.raises(InputError, match=r"10\.0 MB are free.*train\.history=false"):
        do("train", tmp_path / "full")


def test_a_run_from_before_these_settings_resumes_without_a_history(origin, tmp_path):
    with pytest.raises(JobError):
        do(
            "train",
            tmp_path,
            tamper=lambda e: None if (tmp_path / "origin/rounds.jsonl").exists() else e.reply,
        )
    shutil.rmtree(RunFolder(tmp_path).history.folder)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    old = manifest["settings"]
    del old["options"], old["compare"], old["sites"]["public-share"], old["unlearn"]["public-path"]
    del old["train"]["history"], old["train"]["strategy"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    sign_again(tmp_path)
    do("train", tmp_path, "sites.public-share=0.1")  # as its preset now has it
    assert model_bytes(tmp_path) == model_bytes(origin) and not RunFolder(tmp_path).history.complete
    assert RunFolder(tmp_path).manifest().settings.sites.public_share == 0


def test_the_public_split_shares_no_patient_with_any_site(clinic):
    assignment = assign(tiny(*of_clinic(clinic), "sites.split=iid", "sites.public-share=0.2"))
    at_sites = np.concatenate(list(assignment.rows.values()))
    assert len(assignment.public) == 18 and sorted([*assignment.public, *at_sites]) == list(range(90))
    assert not set(assignment.dataset.groups[assignment.public]) & set(assignment.dataset.groups[at_sites])


def test_an_unreadable_public_image_is_named_too(clinic):
    overrides = [*of_clinic(clinic), "sites.split=iid", "sites.public-share=0.2", "sites.min-size=2"]
    assignment = assign(load_settings("digits", overrides))
    (broken := assignment.dataset.sources[assignment.public[0]]).write_bytes(b"?")
    found = api.inspect(overrides=overrides, progress=False)
    assert [each.path for each in found.unreadable] == [str(broken)] and (found.images, found.public) == (
        72,
        17,
    )


def test_the_demo_and_the_cpu_presets_set_one_aside_but_the_demo_takes_none_of_real_data():
    assert [name for name in PRESETS if load_settings(name).sites.public_share] == [
        "digits",
        "isic2018-cpu",
        "rsna-ich-cpu",
        "digits-exact",
    ]
    assert not load_settings("digits", ["data.format=folder"]).sites.public_share
