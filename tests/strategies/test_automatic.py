"""What a request decides by itself: its strength, the length of its recovery, and its method."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.counting import counting
from iff_fcu_app import api
from iff_fcu_app.core.config import TrainSettings
from iff_fcu_app.core.config_io import PRESETS, load_settings
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.messages import unpack_reply
from iff_fcu_app.core.store.run_folder import RunFolder
from strategies import recovery_budget
from strategies.method import Method
from tests.support.helpers import EQUIPPED, FIXED, TINY, do, here, model_bytes, snapshot


def details(run):
    return RunFolder(run).latest().checkpoint.result().details


def test_only_the_papers_presets_fix_the_strength():
    fixed = {
        name: (load_settings(name).unlearn.learning_rate, load_settings(name).recover.rounds)
        for name in PRESETS
    }
    assert {name: each for name, each in fixed.items() if each != ("auto", "auto")} == {
        "isic2018": (1e-5, 10),
        "rsna-ich": (1e-5, 10),
    }


@given(st.integers(1, 300), st.integers(1, 100), st.integers(1, 50), st.integers(0, 5000), st.floats(0, 200))
@example(15, 1, 1, 0, 0)
def test_the_first_phase_keeps_to_the_budget_unless_its_steps_are_the_fewest(
    rounds, steps, sites, images, spent
):
    train = TrainSettings.model_validate({"rounds": rounds, "local-steps": steps})
    own_rounds, own_steps = recovery_budget.first_phase_size(train, sites, images, spent)
    cost = spent + own_rounds * own_steps * sites + (own_rounds + 1) * images / 32 / 3
    assert 1 <= own_steps <= steps and 1 <= own_rounds < max(3, rounds // 4)
    budget = rounds * steps * sites / 10 + 1e-6
    if own_steps > -(-steps // 4):
        assert cost <= budget
    elif own_rounds > 1:  # the steps can fall no further, and the rounds are rounded to the nearest
        assert cost <= budget + (steps * sites + images / 32 / 3) / 2


@pytest.mark.parametrize("method", ["ledger", "iff-fcu", "finetune"])
def test_a_method_counts_what_it_computes(equipped, method):
    with (
        counting() as passes,
        mock.patch.object(Method, "length", return_value=0),
        mock.patch("iff_fcu_app.jobs.dispatch.audit_request"),
        mock.patch("iff_fcu_app.core.store.request.Request.add_audit"),
    ):
        do("unlearn", equipped, *EQUIPPED, f"unlearn.method={method}")
    trained = passes.trained - 2 * (method == "iff-fcu")  # one blank image shows each frozen model's layers
    scored = sum(site.size for site in RunFolder(equipped).manifest().sites.values())
    assert details(equipped)["spent"] == pytest.approx((trained + (passes.forward_only - scored) / 3) / 16)


@pytest.mark.parametrize(("tolerance", "rounds"), [(100, 1), (-100, 3)])
def test_recovery_goes_on_only_while_validation_lags_and_resumes_alike(equipped, tmp_path, tolerance, rounds):
    twin, settings = (
        shutil.copytree(equipped, tmp_path / "twin"),
        (*EQUIPPED, "unlearn.method=ledger"),
    )
    with mock.patch.object(recovery_budget, "TOLERANCE", tolerance):
        grid = do("unlearn", equipped, *settings)
        for _ in range(rounds):  # it is cut off after each round
            done = len(RunFolder(twin).requests()[0].checkpoint.log()) if RunFolder(twin).requests() else 0
            with pytest.raises(JobError):
                do(
                    "unlearn",
                    twin,
                    *settings,
                    tamper=lambda e, done=done: (
                        None
                        if any(len(r.checkpoint.log()) > done for r in RunFolder(twin).requests())
                        else e.reply
                    ),
                )
        do("unlearn", twin, *settings)
    assert model_bytes(twin) == model_bytes(equipped)
    tasks = [e.config for e in grid.exchanges if e.site == "site-1" and e.client == "TrainClient"]
    assert [(task["steps"], task["learning-rate"]) for task in tasks] == [
        (1, pytest.approx(1e-4)),
        (2, 1e-3),
        (2, pytest.approx(5e-4)),
    ][:rounds]
    assert api.status(equipped).requests[0].rounds == rounds

    # What decided was measured on no test image, and at no leaving site.
    checks = [e for e in grid.exchanges if "split" in e.config]
    assert [(e.site, *unpack_reply(e.reply).metrics) for e in checks] == [
        ("site-1", "validation"),
        ("site-3", "validation"),
    ]


def silent(exchange):
    return None if exchange.site == "site-1" else exchange.reply


@pytest.mark.parametrize(
    ("history", "tamper", "same", "why"),
    [
        (True, silent, ["unlearn.method=ledger"], "has the history"),
        (False, None, ["unlearn.method=iff-fcu", "unlearn.retain-source=local"], "the run keeps none."),
        (False, silent, ["unlearn.method=retrain"], "iff-fcu needs site-1 online"),
    ],
)
def test_auto_takes_the_best_way_that_is_open_and_says_why(trained, tmp_path, history, tamper, same, why):
    if not history:
        shutil.rmtree(trained / "origin" / "history")
    do("unlearn", twin := shutil.copytree(trained, tmp_path / "twin"), *same, "unlearn.insist=true")
    summary, grid = here(api.unlearn, trained, site="site-1", method="auto", insist=True, tamper=tamper)
    (request,) = summary.requests
    assert model_bytes(trained) == model_bytes(twin) and request.method == same[0].partition("=")[2]
    assert why in request.choice and why in summary.report.read_text()
    assert json.loads(request.record.read_text())["settings"]["unlearn"]["method"] == "auto"
    assert not any(e.client == "ShareImagesClient" for e in grid.exchanges)

    before = snapshot(trained)
    api.unlearn(trained, site="site-1", method="auto")
    api.unlearn(trained, site="site-1")
    assert snapshot(trained) == before


def test_auto_removes_a_part_by_iff_fcu(trained):
    summary, _ = here(api.unlearn, trained, site="site-1", classes=["3"], method="auto", insist=True)
    assert summary.requests[0].method == "iff-fcu" and "cannot tell a part" in summary.requests[0].choice


def test_a_site_that_falls_silent_in_its_own_step_stops_auto(trained):
    shutil.rmtree(trained / "origin" / "history")
    with pytest.raises(JobError, match="No reply from site-1"):
        do(
            "unlearn",
            trained,
            "unlearn.method=auto",
            tamper=lambda e: silent(e) if e.kind == "train" else e.reply,
        )


def test_a_parts_own_validation_images_have_no_say_in_recovery(trained):
    with mock.patch.object(Method, "length", autospec=True, return_value=0) as length:
        do("unlearn", trained, "unlearn.method=finetune", "unlearn.classes=[0,1,2,3,4]")
    per_class = np.sum(length.call_args_list[0].args[0]._context.before["site-1"]["validation"], axis=1)
    assert not per_class[:5].any() and per_class.any()


def test_a_run_from_before_the_automatic_defaults_keeps_its_own(trained):
    do("run", trained, *FIXED)
    manifest = json.loads((trained / "manifest.json").read_text())
    del manifest["settings"]["unlearn"]["drift"], manifest["settings"]["sites"]["public-share"]
    manifest["settings"]["unlearn"]["learning-rate"] = 3e-4  # such a run had fixed values, as in FIXED
    manifest["settings"]["recover"]["rounds"] = 1
    (trained / "manifest.json").write_text(json.dumps(manifest))
    unset = [each for each in TINY if not each.startswith("sites.public")]
    for _ in range(2):
        before = snapshot(trained)
        api.run("digits", out=trained, overrides=unset)
        assert snapshot(trained) == before
        api.purge(trained)
