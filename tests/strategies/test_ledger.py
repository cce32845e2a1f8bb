"""Subtracting once, and the sums that go on from model to model so that it stays possible."""

import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.messages import unpack_reply
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.ml.models import trainable_names
from strategies import iff_fcu
from strategies.carried_sums import carried_sums
from tests.support.helpers import CLINICS, EQUIPPED, assign, do, of_clinic, snapshot, tiny

pytestmark = pytest.mark.usefixtures("brief_audit")

LEDGER = (*EQUIPPED, "unlearn.method=ledger", "recover.rounds=1")
SITES = ("site-1", "site-2", "site-3")
OWN = """
import numpy as np
from iff_fcu_app.extend import FedAvg, Method

class Median(FedAvg):
    def aggregate(self, weights, models):
        median = np.median([self.vector(model) for model in models.values()], axis=0)
        return self.with_vector(self.average(models), median)

class Reset(Method):
    def forget(self, weights):
        return self.random_weights(0)
"""


def updates(exchanges):
    """Each site's weighted sum of updates in float64, from the messages of the rounds alone."""
    rounds, sums = [], {}
    for exchange in (each for each in exchanges if "validate" in each.config):
        if not rounds or exchange.site in rounds[-1]:
            rounds.append({})
        rounds[-1][exchange.site] = exchange
    for by_site in rounds:
        sizes = {site: unpack_reply(each.reply).examples for site, each in by_site.items()}
        for site, each in by_site.items():
            update = each.returned["conv1.weight"].astype(np.float64) - each.arrays["model"]["conv1.weight"]
            sums[site] = sums.get(site, 0) + update * sizes[site] / sum(sizes.values())
    return sums


def start_of_recovery(grid):
    return next(each for each in grid.exchanges if "validate" in each.config).arrays["model"]["conv1.weight"]


def chosen(run, *settings):
    applied, why = choose_method(tiny(*EQUIPPED, *settings, "unlearn.method=auto"), RunFolder(run), SITES)
    return applied.unlearn.method, why


def test_all_that_a_site_ever_added_leaves_after_a_part_further_training_and_a_purge(training, equipped):
    run = RunFolder(equipped)
    initial, sums = run.initial_weights()["conv1.weight"], updates(training[1])

    def step(job, *settings, without=None):
        """Run a job that is to take out the sum of the site `without`, and add its rounds to the sums."""
        grid = do(job, equipped, *LEDGER, *settings)
        sums.pop(without, None)
        np.testing.assert_allclose(start_of_recovery(grid), initial + sum(sums.values()), atol=1e-5)
        for site, update in updates(grid.exchanges).items():
            sums[site] = sums.get(site, 0) + update
        return grid

    grid = step("unlearn", "unlearn.classes=[0,1,2]", without="site-2")
    assert {each.site for each in grid.exchanges if each.kind == "train"} == set(SITES)  # the rest joins
    step("train-more", "train-more.to-round=5")
    step("unlearn", "unlearn.site=site-1", without="site-1")
    api.purge(equipped)
    (folder,) = equipped.rglob("history")
    assert len(list(folder.rglob("*.safetensors"))) == 2  # of the two sites that remain
    assert chosen(equipped)[0] == "ledger"
    step("unlearn", without="site-2")


def test_only_the_sums_that_a_request_can_start_from_are_kept(equipped):
    for label in range(3):
        do("unlearn", equipped, *LEDGER, f"unlearn.classes=[{label}]")
    assert sorted(folder.parent.name for folder in equipped.rglob("history")) == ["0002", "0003", "origin"]


def test_the_server_needs_no_model_to_know_the_trainable_parameters(equipped):
    run = RunFolder(equipped)
    with mock.patch("iff_fcu_app.ml.models.trainable_names", side_effect=AssertionError):
        do("unlearn", equipped, *LEDGER)
    assert run.latest().checkpoint.sums.parameter_names() == trainable_names(run.spec())


def test_an_interrupted_recovery_leaves_the_same_sums(equipped, tmp_path):
    twin, settings = shutil.copytree(equipped, tmp_path / "twin"), (*LEDGER, "recover.rounds=2")
    do("unlearn", equipped, *settings)
    log = twin / "requests/0001/rounds.jsonl"
    with pytest.raises(JobError):
        do("unlearn", twin, *settings, tamper=lambda each: None if log.exists() else each.reply)
    do("unlearn", twin, *settings)
    assert snapshot(twin / "requests/0001/history") == snapshot(equipped / "requests/0001/history") != {}


@pytest.mark.parametrize(
    ("method", "next_method"),
    [("retrain", "ledger"), ("fcu", "ledger"), ("not", "iff-fcu"), ("fedosd", "iff-fcu"), ("own", "iff-fcu")],
)
def test_auto_takes_the_ledger_only_if_the_sums_still_describe_the_weights(
    equipped, tmp_path, method, next_method
):
    (tmp_path / "resetting.py").write_text(OWN)
    method = f"{tmp_path}/resetting:Reset" if method == "own" else method
    do("unlearn", equipped, *LEDGER, "unlearn.site=site-1", f"unlearn.method={method}")
    assert chosen(equipped)[0] == next_method


def test_a_training_that_does_not_average_is_refused_in_every_form(tmp_path):
    (tmp_path / "medians.py").write_text(OWN)
    strategy = f"train.strategy={tmp_path}/medians:Median"
    do("train", run := tmp_path / "run", *EQUIPPED, strategy)
    method, why = chosen(run, strategy)
    assert method == "iff-fcu" and "do not add up" in why
    for form in ("once", "filtered"):
        with pytest.raises(InputError, match="not plain averages"):
            do("unlearn", run, *LEDGER, strategy, f"options.ledger.form={form}")


def test_a_held_out_patient_leaves_the_sums_as_they_are(clinic, tmp_path):
    do("train", run := tmp_path / "run", *of_clinic(clinic))
    assignment = assign(tiny(*of_clinic(clinic)))
    patient = assignment.dataset.group_names[assignment.dataset.groups[assignment.rows[CLINICS[0]][-1]]]
    do("unlearn", run, *of_clinic(clinic), f"unlearn.patients=[{patient}]")
    assert snapshot(run / "requests/0001/history/sums") == snapshot(run / "origin/history/sums") != {}


def test_a_run_that_kept_no_later_sums_falls_back_on_origins_but_not_under_auto(training, equipped):
    do("unlearn", equipped, *LEDGER, "unlearn.site=site-1")
    shutil.rmtree(equipped / "requests/0001/history")  # as in format 1
    assert chosen(equipped)[0] == "iff-fcu"
    expected = RunFolder(equipped).current_model()["conv1.weight"] - updates(training[1])["site-2"]
    np.testing.assert_allclose(start_of_recovery(do("unlearn", equipped, *LEDGER)), expected, atol=1e-5)


@given(st.integers(0, 1000), st.floats(0, 2), st.floats(0, 1), st.booleans())
def test_carried_sums_add_up_and_follow_a_factor_on_the_remaining_sites(seed, factor, left, of_part):
    a, b, leaving, step = np.random.default_rng(seed).normal(size=(4, 2000)) * [[1], [1], [1], [0.01]]
    sums, shares = {"a": a, "b": b}, {"a": 0.25, "b": 0.75}
    if of_part:
        sums, shares = sums | {"host": leaving}, {"a": 0.2, "b": 0.3, "host": 0.5}
    after = factor * (a + b) + left * leaving + step
    carried = dict(carried_sums(sums.get, a + b + leaving, after, shares, ["host"] * of_part))
    np.testing.assert_allclose(sum(carried.values()), after, atol=1e-9)
    expected = factor * a + (0 if of_part else 0.25 * left * leaving)
    np.testing.assert_allclose(carried["a"], expected, atol=0.03)


def test_a_round_within_iff_fcus_own_step_counts_for_the_site_that_made_it(equipped):
    run = RunFolder(equipped)
    before = run.history.summed_update("site-1")["conv1.weight"]
    with mock.patch.object(iff_fcu, "REACH", 0):  # so that the step is the move and the round alone
        grid = do("unlearn", equipped, *LEDGER, "unlearn.method=fcu")
    trained = [each for each in grid.exchanges if each.client == "TrainClient" and each.site == "site-1"]
    sizes = {name: site.train_size for name, site in run.manifest().sites.items()}
    added = sum(each.returned["conv1.weight"] - each.arrays["model"]["conv1.weight"] for each in trained)
    share = sizes["site-1"] / (sizes["site-1"] + sizes["site-3"])
    left_behind = 0.5 * run.history.summed_update("site-2")["conv1.weight"]
    found = run.latest().checkpoint.sums.summed_update("site-1")["conv1.weight"]
    assert len(trained) == 2
    np.testing.assert_allclose(found, 0.5 * before + share * (left_behind + added), atol=1e-6)
