"""IFF-FCU's automatic strength: its rate, its moves towards the downgraded weights, and when it stops."""

import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from clients.probe import ProbeClient
from iff_fcu_app.core import events
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.sites import PreparedSites
from strategies import iff_fcu
from tests.support.helpers import EQUIPPED, FIXED, do, model_bytes

FCU = (*EQUIPPED, "unlearn.method=fcu", "recover.rounds=1")
# With all the digits, a site has enough patients for a signal.
SIGNAL = ("data.max-images=0", "sites.split=iid", "canary.noise=0.2", "canary.twins=0.3", "recover.rounds=1")


def calls(grid, client):
    return [exchange for exchange in grid.exchanges if exchange.client == client]


def details(run):
    return RunFolder(run).latest().checkpoint.result().details


@pytest.mark.parametrize(("errors", "kept"), [((98, 99), 0.25), ((1, 2), 0.5)])
def test_the_rate_and_the_first_move_by_their_formulas(equipped, errors, kept):
    run = RunFolder(equipped)
    initial, trained, names = run.initial_weights(), run.current_model(), run.history.summed_update("site-1")
    with mock.patch.object(iff_fcu, "TRAINING_ERRORS", errors):
        grid = do("unlearn", equipped, *FCU, "unlearn.steps=20")
    (step,) = calls(grid, "IffFcuClient")
    change = np.concatenate([(trained[name] - initial[name]).ravel() for name in names], dtype=np.float64)
    assert step.config["learning-rate"] == pytest.approx(7 * np.sqrt(np.mean(change**2)) / kept / 20)
    moved = calls(grid, "TrainClient")[0].arrays["model"]
    for name in names:
        np.testing.assert_allclose(
            moved[name], (1 - kept) * initial[name] + kept * step.returned[name], atol=1e-6
        )


@pytest.mark.parametrize(("aucs", "kept"), [([55], 0.5), ([57, 40], 0.25), ([90, 90, 90], 0.125)])
def test_it_moves_on_until_the_sites_training_images_look_unseen(equipped, aucs, kept):
    staged = list(aucs)

    def signal(client, parameters, config):
        return 0.0, 100, {"auc": staged.pop(0), "error": 3.0}

    with (
        mock.patch("clients.membership.MembershipClient.evaluate", signal),
        mock.patch.object(events, "note") as note,
    ):
        do("unlearn", equipped, *FCU)
    assert not staged and details(equipped)["kept"] == kept
    assert ("still stand out" in str(note.call_args_list)) == (aucs[-1] == 90)


def test_the_audit_judges_on_other_images_than_those_that_steered(tmp_path):
    do("train", tmp_path, *SIGNAL)
    seen, logits = {}, ProbeClient.outputs

    def watched(client, model, images):
        seen.setdefault(type(client).__name__, set()).update(image.tobytes() for image in images)
        return logits(client, model, images)

    with (
        mock.patch.object(ProbeClient, "outputs", watched),
        mock.patch("iff_fcu_app.audit.canaries.Canaries.with_noise", lambda _, images, *rest: images),
    ):
        do("unlearn", tmp_path, *SIGNAL, "unlearn.method=fcu", "unlearn.insist=true")
    steered, judged = seen["MembershipClient"], seen["AuditClient"] | seen["CanaryClient"]
    assert len(steered) > 100 and len(judged) > 300 and not steered & judged


def test_automatic_alpha_takes_the_most_selective_and_equals_that_fixed_alpha(equipped, tmp_path):
    settings = (*EQUIPPED, "recover.rounds=1")
    do("unlearn", twin := shutil.copytree(equipped, tmp_path / "twin"), *settings, "unlearn.alpha=0.7")
    own, others = iter([9, 3, 5]), iter([9, 1, 2])

    def staged(method, weights, change, strengths, sites):
        return [next(own if sites == ["site-2"] else others)]

    with mock.patch.object(iff_fcu, "measure_drifts", staged):
        grid = do("unlearn", equipped, *settings, "unlearn.alpha=auto")
    assert [each.config["alpha"] for each in calls(grid, "IffFcuClient")] == [0.2, 0.7, 2]
    assert details(equipped)["alpha"] == 0.7 and model_bytes(equipped) == model_bytes(twin)


@pytest.mark.parametrize("method", ["ledger", "iff-fcu"])
def test_no_test_image_has_a_say_in_the_model(equipped, tmp_path, method):
    settings = (*EQUIPPED, f"unlearn.method={method}", "unlearn.alpha=auto", "audit.min-count=1")
    do("unlearn", twin := shutil.copytree(equipped, tmp_path / "twin"), *settings)
    real = PreparedSites.open

    def blinded(self, name, phase=None):
        site = real(self, name, phase)
        site.splits["test"] = replace(site.splits["test"], images=255 - site.splits["test"].images[:])
        return site

    with mock.patch.object(PreparedSites, "open", blinded):
        do("unlearn", equipped, *settings)
    assert model_bytes(equipped) == model_bytes(twin)
    scored = [RunFolder(run).latest().checkpoint.result().evaluation["site-3"] for run in (equipped, twin)]
    assert scored[0]["train"] == scored[1]["train"] and scored[0]["test"] != scored[1]["test"]


def test_a_transformer_gets_fgmp_or_a_warning_and_no_recalibration(tmp_path):
    model = ("model.name=vit_tiny_patch16_224", "data.image-size=28", "train.rounds=1", "unlearn.insist=true")
    with mock.patch.object(events, "note") as note:
        do("train", tmp_path, *model)
        assert "sees only 33% of each image" in str(note.call_args_list)
        grid = do("unlearn", tmp_path, *model, "unlearn.method=fcu")
        assert details(tmp_path)["fgmp_share"] > 0.95 and "FGMP" not in str(note.call_args_list)
        do("unlearn", tmp_path, *model, "unlearn.method=fcu", *FIXED)
    assert f"FGMP reaches only {details(tmp_path)['fgmp_share']:.0%}" in str(note.call_args_list)
    assert not calls(grid, "RecalibrateClient")


@pytest.mark.parametrize("downgraded", [True, False])
def test_it_warns_if_a_checkpoint_was_not_trained_from_the_downgraded_weights(origin, tmp_path, downgraded):
    imported = [f"model.checkpoint={origin}/model.safetensors", "seed=1", "unlearn.insist=true"]
    imported += [f"model.downgraded={origin}/initial.safetensors"] * downgraded
    with mock.patch.object(events, "note") as note:
        do("run", tmp_path, *imported, "unlearn.method=fcu", "recover.rounds=0")
    assert ("not trained from the downgraded" in str(note.call_args_list)) != downgraded
