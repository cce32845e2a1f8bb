"""The ledger's older forms, with their filter and their search for a strength."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import unpack_reply
from iff_fcu_app.core.store.history import History
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.ml.batches import shuffled_rows
from iff_fcu_app.ml.unlearning.projection import DAMPING, project, projection_matrix, strength_at
from strategies import ledger
from strategies.drift import BATCHES
from tests.support import plain
from tests.support.helpers import EQUIPPED, LOCAL, do, flags, model_bytes, open_sites, tiny

pytestmark = pytest.mark.usefixtures("brief_audit")

LEDGER = (*EQUIPPED, "unlearn.method=ledger", "options.ledger.form=filtered")


def calls(grid, client):
    return [exchange for exchange in grid.exchanges if exchange.client == client]


def forgotten(grid):
    """The weights that recovery starts from, but for their statistics."""
    return calls(grid, "TrainClient")[0].arrays["model"]


def assert_same_parameters(found, expected, atol):
    for name, array in expected.items():
        if "running" not in name and "tracked" not in name:
            np.testing.assert_allclose(found[name], array, atol=atol)


def details(run):
    return RunFolder(run).latest().checkpoint.result().details


def batches(run, exchange):
    (site,) = [site for site in open_sites(tiny(*EQUIPPED)) if site.name == exchange.site]
    rows = shuffled_rows(len(site.train), 16, np.random.default_rng(exchange.config["seed"]))
    return [plain.normalise(run, site.train.images[next(rows)]) for _ in range(BATCHES)]


def mean_drifts(probes):
    return np.mean([json.loads(unpack_reply(each.reply).metrics["drifts"]) for each in probes], axis=0)


@given(st.integers(0, 1000), st.sampled_from([(5, 4), (5, 4, 1, 1), (2, 4, 3, 3)]))
def test_the_filter_is_a_ridge_regression_against_the_other_sites_inputs(seed, shape):
    """It is the nearest update that leaves their outputs alone: min |X d|^2 / n + damping |d - update|^2."""
    random = np.random.default_rng(seed)
    inputs, update = random.normal(size=(50, 4)) * [10, 1, 0.1, 0], random.normal(size=shape)
    covariances = inputs.T @ inputs / 50
    root = np.sqrt(DAMPING * np.linalg.eigvalsh(covariances).mean())
    columns = np.moveaxis(update, 1, 0).reshape(4, -1)
    system = np.vstack([inputs / np.sqrt(50), root * np.eye(4)])
    expected = np.linalg.lstsq(system, np.vstack([np.zeros((50, columns.shape[1])), root * columns]))[0]
    found = project(update, projection_matrix(covariances))
    np.testing.assert_allclose(np.moveaxis(found, 1, 0).reshape(4, -1), expected, atol=1e-6)
    np.testing.assert_allclose(found[:, 3], update[:, 3])  # an input that they never use


def test_the_filter_of_a_dead_layer_passes_everything():
    np.testing.assert_equal(projection_matrix(np.zeros((3, 3))), np.eye(3))


@pytest.mark.parametrize(
    ("drifts", "strength"),
    [
        ([0.01, 0.16, 2.56], 2),  # (s / 10)^2
        ([0.16, 2.56, 40], 0.5),
        ([0, 0, 0.01], 16),
        ([0.01, float("nan"), 0], 1),
        ([0.04, 0.01, 3], 1),
    ],
)
def test_the_strength_is_where_the_drift_first_meets_the_tolerance(drifts, strength):
    assert strength_at(0.04, [1, 4, 16], drifts) == pytest.approx(strength)


@pytest.mark.parametrize("s", [0, 0.4, 1])
def test_the_plain_form_rescales_the_training_without_the_sites_sum(equipped, s):
    run, sizes = RunFolder(equipped), [len(site.train) for site in open_sites(tiny(*EQUIPPED))]
    start, end, own = run.initial_weights(), run.current_model(), run.history.summed_update("site-2")
    divisor = 1 - s * sizes[1] / sum(sizes)
    options = ("options.ledger.form=plain", f"options.ledger.strength={s / divisor}")
    found = forgotten(do("unlearn", equipped, *LEDGER, *options))
    expected = {name: start[name] + (end[name] - start[name] - s * own[name]) / divisor for name in own}
    assert_same_parameters(found, expected, 1e-5)


def test_the_filtered_form_from_its_measurements(training, equipped):
    grid, origin = do("unlearn", equipped, *LEDGER), training[0]
    model, own = plain.load(origin).eval(), RunFolder(origin).history.summed_update("site-2")
    reports, probes = calls(grid, "CovarianceClient"), calls(grid, "DriftClient")
    assert [each.site for each in reports + probes] == ["site-1", "site-3"] * 2

    with torch.no_grad():
        images = torch.cat(batches(origin, reports[0]))
        inputs = {
            "conv1.weight": functional.unfold(images, 7, padding=3, stride=2),
            "layer1.0.conv1.weight": model.maxpool(model.act1(model.bn1(model.conv1(images)))),
            "fc.weight": model.forward_features(images).mean((2, 3)),
        }
    for name, x in inputs.items():
        columns = x.transpose(0, 1).flatten(1).double().numpy()
        np.testing.assert_allclose(reports[0].returned[name], columns @ columns.T / len(columns.T), atol=1e-4)
    change, returned = probes[0].arrays["change"], [each.returned for each in reports]
    assert change.keys() == {name for name, array in own.items() if array.ndim > 1}
    for name, step in change.items():
        covariances = np.mean([each[name] for each in returned], axis=0)
        np.testing.assert_allclose(step, -project(own[name], projection_matrix(covariances)), atol=1e-6)

    def answers(strength):
        moved = plain.load(origin).train()
        for name, step in change.items():
            moved.get_parameter(name).data += strength * torch.tensor(step)
        return torch.cat([moved(x) for x in batches(origin, probes[0])]).detach().double().softmax(1)

    before, tried = answers(0), ledger.STRENGTHS["filtered"]
    expected = [(before * (before / answers(s)).log()).sum(1).mean().item() for s in tried]
    assert mean_drifts(probes[:1]) == pytest.approx(expected, rel=0.01, abs=1e-6)

    strength = details(equipped)["strength"]
    assert strength == pytest.approx(strength_at(tiny().unlearn.drift, tried, mean_drifts(probes)))
    expected = {n: w + strength * change.get(n, 0) for n, w in RunFolder(origin).current_model().items()}
    assert_same_parameters(forgotten(grid), expected, 1e-6)


def test_no_moment_is_taken_of_whole_images(tmp_path):
    (tmp_path / "flat.py").write_text(
        "from torch import nn\n"
        "def build(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(768, 8), nn.ReLU(), nn.Linear(8, num_classes))\n"
    )
    grid = do("run", tmp_path / "run", *LEDGER, "model.name=flat:build", f"model.path={tmp_path}")
    for each in calls(grid, "CovarianceClient"):
        assert {name: array.shape for name, array in each.returned.items() if array.size} == {
            "3.weight": (8, 8)
        }


@pytest.mark.parametrize("form", ["once", "filtered", "plain"])
def test_it_needs_no_word_from_the_sites_that_leave(equipped, tmp_path, form):
    twin, settings = shutil.copytree(equipped, tmp_path / "twin"), (*LEDGER, f"options.ledger.form={form}")
    do("unlearn", equipped, *settings, "unlearn.site=[site-1,site-2]")
    do(
        "unlearn",
        twin,
        *settings,
        "unlearn.site=[site-2,site-1]",
        tamper=lambda e: e.reply if e.site == "site-3" else None,
    )
    assert model_bytes(twin) == model_bytes(equipped)


def test_a_later_request_reads_nothing_of_a_removed_site(equipped):
    do("unlearn", equipped, *LEDGER, "unlearn.site=site-1")
    with mock.patch.object(
        History, "summed_update", autospec=True, side_effect=History.summed_update
    ) as read:
        grid = do("unlearn", equipped, *LEDGER, "options.ledger.form=plain")
    assert {call.args[1] for call in read.call_args_list} == {"site-2", "site-3"}
    assert [e.kind for e in grid.exchanges if e.site == "site-1"] == ["query"]


def test_it_is_refused_once_the_weights_have_been_replaced(equipped):
    do("unlearn", equipped, *EQUIPPED, "unlearn.site=site-1", "unlearn.method=scratch")
    with pytest.raises(InputError, match="scratch has replaced them"):
        do("unlearn", equipped, *LEDGER)


def test_the_plain_form_adds_nothing_back_of_a_site_that_left_earlier_in_the_request(equipped):
    run, plain_form = RunFolder(equipped), ("options.ledger.form=plain", "options.ledger.strength=1")
    start, (n1, n2, n3) = run.current_model(), (len(site.train) for site in open_sites(tiny(*EQUIPPED)))
    s1, s2, s3 = (run.history.summed_update(f"site-{number}") for number in (1, 2, 3))
    found = forgotten(do("unlearn", equipped, *LEDGER, *plain_form, "unlearn.site=[site-1,site-2]"))
    first = {n: n1 / (n1 + n2 + n3) * (s1[n] + s2[n] + s3[n]) - s1[n] for n in s1}
    second = {n: n2 / (n2 + n3) * (s2[n] + s3[n]) - s2[n] for n in s1}
    assert_same_parameters(found, {n: start[n] + first[n] + second[n] for n in s1}, 1e-5)


def test_a_strength_alone_means_the_filtered_form_which_warns(equipped, tmp_path, command):
    twin = shutil.copytree(equipped, tmp_path / "twin")
    do("unlearn", twin, *LEDGER, "options.ledger.strength=3")
    words = ["unlearn", equipped, "--site", "site-2", "--method", "ledger", "--insist"]
    words += flags(LOCAL, "options.ledger.strength=3")
    status, _, errors = command(*words, *flags("options.ledger.form=once"))
    assert status == 2 and "has no strength" in errors
    status, _, errors = command(*words)
    assert status == 0 and "easier to detect" in " ".join(errors.split())
    assert model_bytes(equipped) == model_bytes(twin)
