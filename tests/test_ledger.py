import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from iff_fcu_app.core.batches import shuffled_rows
from iff_fcu_app.core.ledger import DAMPING, strength_at, unshared
from iff_fcu_app.core.messages import unpack_reply
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.errors import InputError
from strategies.ledger import BATCHES, STRENGTHS
from tests import plain
from tests.helpers import EQUIPPED, do, model_bytes, open_sites, tiny

LEDGER = (*EQUIPPED, "unlearn.method=ledger")


def calls(grid, client):
    return [exchange for exchange in grid.exchanges if exchange.client == client]


def forgotten(grid):
    return calls(grid, "RecalibrateClient")[0].arrays["model"]


def batches(run, exchange):
    (site,) = [site for site in open_sites(tiny(*EQUIPPED)) if site.name == exchange.site]
    rows = shuffled_rows(len(site.train), 16, np.random.default_rng(exchange.config["seed"]))
    return [plain.normalise(run, site.train.images[next(rows)]) for _ in range(BATCHES)]


@given(st.integers(0, 1000), st.sampled_from([(5, 4), (5, 4, 1, 1), (2, 4, 3, 3)]))
def test_the_filter_is_a_ridge_regression_against_the_other_sites_inputs(seed, shape):
    """It is the nearest update that leaves their outputs alone: min |X d|^2 / n + damping |d - update|^2."""
    random = np.random.default_rng(seed)
    inputs, update = random.normal(size=(50, 4)) * [10, 1, 0.1, 0], random.normal(size=shape)
    covariance = inputs.T @ inputs / 50
    root = np.sqrt(DAMPING * np.linalg.eigvalsh(covariance).mean())
    columns = np.moveaxis(update, 1, 0).reshape(4, -1)
    system = np.vstack([inputs / np.sqrt(50), root * np.eye(4)])
    expected = np.linalg.lstsq(system, np.vstack([np.zeros((50, columns.shape[1])), root * columns]))[0]
    found = unshared(update, covariance)
    np.testing.assert_allclose(np.moveaxis(found, 1, 0).reshape(4, -1), expected, atol=1e-9)
    np.testing.assert_allclose(found[:, 3], update[:, 3])  # an input that they never use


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
    for name, array in end.items():
        expected = start[name] + (array - start[name] - s * own[name]) / divisor if name in own else array
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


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
        expected = np.cov(x.transpose(0, 1).flatten(1).double().numpy(), bias=True)
        np.testing.assert_allclose(reports[0].returned[name], expected, atol=1e-4)
    direction = probes[0].arrays["direction"]
    assert direction.keys() == {name for name, array in own.items() if array.ndim > 1}
    for name, step in direction.items():
        covariance = np.mean([each.returned[name] for each in reports], axis=0)
        np.testing.assert_allclose(step, unshared(own[name], covariance), atol=1e-6)

    def answers(strength):
        moved = plain.load(origin).train()
        for name, step in direction.items():
            moved.get_parameter(name).data -= strength * torch.tensor(step)
        return torch.cat([moved(x) for x in batches(origin, probes[0])]).detach().double().softmax(1)

    drifts, before = [json.loads(unpack_reply(e.reply).metrics["drifts"]) for e in probes], answers(0)
    expected = [(before * (before / answers(s)).log()).sum(1).mean().item() for s in STRENGTHS["filtered"]]
    assert drifts[0] == pytest.approx(expected, rel=0.01, abs=1e-6)

    record = RunFolder(equipped).latest()
    strength, tolerance = record.stage.result().details["strength"], record.record.settings.options["ledger"]
    assert strength == pytest.approx(strength_at(tolerance["drift"], STRENGTHS["filtered"], np.mean(drifts, axis=0)))
    for name, array in RunFolder(origin).current_model().items():
        np.testing.assert_allclose(
            forgotten(grid)[name], array - strength * direction.get(name, 0), atol=1e-6
        )


@pytest.mark.parametrize("form", ["filtered", "plain"])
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
    RunFolder(equipped).history._file("sums", "site-1").unlink()
    grid = do("unlearn", equipped, *LEDGER, "options.ledger.form=plain")
    assert [e.kind for e in grid.exchanges if e.site == "site-1"] == ["query"]


def test_it_is_refused_once_the_weights_have_been_replaced(equipped):
    do("unlearn", equipped, *EQUIPPED, "unlearn.site=site-1", "unlearn.method=scratch")
    with pytest.raises(InputError, match="scratch has replaced them"):
        do("unlearn", equipped, *LEDGER)
