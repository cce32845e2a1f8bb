"""`train.fraction` and `train.local-epochs`, in the history, the retrains and the methods."""

import math
import shutil

import numpy as np
import pytest

from iff_fcu_app import api
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.helpers import do, flags, model_bytes, of_clinic, rounds_of, tiny

pytestmark = pytest.mark.usefixtures("brief_audit")

SAMPLED = ("sites.count=4", "sites.split=iid", "train.fraction=0.5", "train.rounds=5", "unlearn.insist=true")


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    run = tmp_path_factory.mktemp("sampled")
    return run, rounds_of(do("train", run, *SAMPLED).exchanges)


def sites_in(rounds):
    return [{each.site for each in calls} for calls in rounds]


def test_each_round_has_another_sample_and_the_history_holds_only_what_each_site_did(sampled):
    run, rounds = RunFolder(sampled[0]), sampled[1]
    assert {len(sites) for sites in sites_in(rounds)} == {2} and len(
        set(map(frozenset, sites_in(rounds)))
    ) > 2
    sizes = {name: site.train_size for name, site in run.manifest().sites.items()}
    for site, size in sizes.items():
        expected = np.zeros(10)
        for calls in rounds:
            for each in (each for each in calls if each.site == site):
                update = each.returned["fc.bias"] - each.arrays["model"]["fc.bias"]
                expected += update * size / sum(sizes[other.site] for other in calls)
        np.testing.assert_allclose(run.history.summed_update(site)["fc.bias"], expected, atol=1e-7)
    assert run.sums_of(run.origin)


def test_a_retrain_is_the_sampled_run_that_never_had_the_site(clinic, tmp_path):
    settings = (*of_clinic(clinic), "train.fraction=0.5", "train.rounds=4", "unlearn.insist=true")
    do("run", tmp_path / "removed", *settings, "unlearn.method=retrain")
    clinic.write_text("".join(row for row in clinic.read_text().splitlines(True) if ",Graz," not in row))
    grid = do("train", tmp_path / "never", *settings, nodes=2)
    assert [len(sites) for sites in sites_in(rounds_of(grid.exchanges))] == [1] * 4
    assert model_bytes(tmp_path / "removed") == model_bytes(tmp_path / "never")


def test_a_quorum_shrinks_with_the_sample(tmp_path, sampled):
    def silent(exchange):
        return None if exchange.site == "site-2" and exchange.kind == "train" else exchange.reply

    do("train", tmp_path, *SAMPLED, "compute.quorum=3", tamper=silent)
    missed = [number for number, sites in enumerate(sites_in(sampled[1]), 1) if "site-2" in sites]
    assert missed and api.status(tmp_path).training.absent == {"site-2": missed}


def test_federaser_replays_the_sites_of_the_original_rounds(sampled, tmp_path):
    run = shutil.copytree(sampled[0], tmp_path / "run")
    grid = do("unlearn", run, *SAMPLED, "unlearn.method=federaser", "recover.rounds=0")
    replayed = [each.site for each in grid.exchanges if each.client == "TrainClient"]
    assert replayed == [site for sites in sites_in(sampled[1])[1:] for site in sorted(sites - {"site-1"})]


def test_with_local_epochs_the_budget_is_still_a_share_of_retraining(tmp_path):
    settings = (
        "train.local-epochs=2",
        "train.local-steps=20",
        "train.rounds=4",
        "unlearn.insist=true",
        "unlearn.site=site-1",
        "train.batch-size=12",
    )
    do("train", tmp_path, *settings)
    sizes = {site.name: site.train for site in api.status(tmp_path).sites}
    first_round, *_ = rounds_of(do("unlearn", tmp_path, *settings, "unlearn.method=finetune").exchanges)
    full = {each.site: 2 * math.ceil(sizes[each.site] / 12) for each in first_round}
    assert len(set(full.values())) == 2
    # A quarter of four rounds is one, from which two recalibrations and a validation are paid.
    assert all(full[each.site] / 4 <= each.config["steps"] < full[each.site] for each in first_round)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.momentum=0.9"], "Add train.optimiser=sgd"),
        (["train.fraction=0"], "above 0 and at most 1"),
        (["train.fraction=0.5", "model.freeze=true", "train.strategy=ridge"], "Drop train.fraction"),
    ],
)
def test_a_contradiction_is_refused(command, overrides, words):
    status, _, err = command("train", "--out", "run", *flags(*overrides))
    assert status == 2 and words in err


def test_the_new_settings_default_to_what_a_released_run_did():
    train = tiny().train
    assert (train.fraction, train.local_epochs, train.optimiser, train.mods) == (1, 0, "adam", ())
