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
from iff_fcu_app.core import events
from iff_fcu_app.core.config import TrainSettings
from iff_fcu_app.core.config_io import PRESETS, load_settings
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.messages import unpack_reply
from iff_fcu_app.core.metrics import over_sites, scores
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.tasks.classification import Classification
from strategies import recovery_budget
from strategies.method import Method
from strategies.training_plan import late_decay
from tests.support.helpers import EQUIPPED, FIXED, TINY, do, here, model_bytes, snapshot
from tests.support.records import sign_again

pytestmark = pytest.mark.usefixtures("brief_audit")

TEN_ROUNDS = ("train.rounds=10", "train.local-steps=1", "unlearn.method=ledger", "unlearn.insist=true")


@pytest.fixture(scope="module")
def ten_rounds(tmp_path_factory):
    do("train", folder := tmp_path_factory.mktemp("ten-rounds"), *TEN_ROUNDS)
    return folder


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


@given(st.integers(1, 300), st.integers(1, 100), st.integers(1, 50), st.floats(0, 200), st.floats(0, 50))
@example(15, 1, 1, 0, 0)
def test_each_phase_keeps_to_its_share_unless_its_steps_are_the_fewest(rounds, steps, sites, spent, check):
    train = TrainSettings.model_validate({"rounds": rounds, "local-steps": steps})
    ends = recovery_budget.phase_ends(rounds, gentle=True)
    sizes = recovery_budget.phase_sizes(train, ends, sites, spent, check)
    assert sum(own_rounds for own_rounds, _ in sizes) == rounds
    for (own_rounds, own_steps), share in zip(sizes, ends.values(), strict=True):
        spent += own_rounds * own_steps * sites + check
        assert own_rounds >= 1 and -(-steps // 4) <= own_steps <= steps
        assert spent <= share * rounds * steps * sites + 1e-6 or own_steps == -(-steps // 4)


def test_the_phases_and_their_rates_by_hand():
    train = TrainSettings.model_validate({"local-steps": 20})
    # Retraining takes 3,200 steps. The first phase has 320 - 48 - 12 of them, for 4 rounds at 4 sites.
    gentle, other = (recovery_budget.phase_ends(40, gentle) for gentle in (True, False))
    assert recovery_budget.phase_sizes(train, gentle, 4, 48, 12)[:2] == [(4, 16), (6, 19)]
    assert recovery_budget.phase_sizes(train, other, 4, 48, 12)[0] == (10, 18)
    assert [late_decay(number, 5) for number in range(1, 6)] == pytest.approx([1, 1, 1, 2 / 3, 1 / 3])


@pytest.mark.parametrize("method", ["ledger", "iff-fcu", "finetune"])
def test_a_method_counts_what_it_computes(equipped, method):
    with (
        counting() as passes,
        mock.patch.object(Method, "_length", return_value=0),
        mock.patch("iff_fcu_app.jobs.dispatch.audit_request"),
        mock.patch("iff_fcu_app.core.store.request.Request.add_audit"),
    ):
        do("unlearn", equipped, *EQUIPPED, f"unlearn.method={method}")
    trained = passes.trained - 2 * (method == "iff-fcu")  # one blank image shows each frozen model's layers
    scored = sum(site.size for site in RunFolder(equipped).manifest().sites.values())
    assert details(equipped)["spent"] == pytest.approx((trained + (passes.forward_only - scored) / 3) / 16)
    compute = RunFolder(equipped).latest().checkpoint.result().compute
    assert compute == pytest.approx(passes.trained + (passes.forward_only - scored) / 3, abs=0.01)


@pytest.mark.parametrize(
    ("site", "lag", "rounds", "words"),
    [
        ("site-1", 2, 2, ""),  # this site may take a quarter
        ("site-3", 0, 2, ""),
        ("site-3", 2, 5, "so recovery goes on"),  # this one is large, and may take half
        ("site-1", 4, 10, "as much compute as retraining"),
    ],
)
def test_recovery_goes_on_while_validation_lags_and_says_so(ten_rounds, tmp_path, site, lag, rounds, words):
    run = shutil.copytree(ten_rounds, tmp_path / "run")
    sizes = {name: record.train_size for name, record in RunFolder(run).manifest().sites.items()}
    assert (sizes[site] > sum(sizes.values()) / 3) == (site == "site-3")

    def lagging(task, stats):
        """Scores each check's model `lag` points below Origin."""
        if stats is not checked:
            return true_scores(task, stats)
        before = RunFolder(run).origin.result().evaluation
        return {
            "score": scores(over_sites(before, list(sizes.keys() - {site}), "validation"))["macro_f1"] - lag
        }

    checked, true_scores = object(), Classification.scores
    with (
        mock.patch("strategies.recovery.stats_on", return_value=checked),
        mock.patch.object(Classification, "scores", lagging),
        mock.patch.object(events, "note") as note,
    ):
        do("unlearn", run, *TEN_ROUNDS, f"unlearn.site={site}")
    assert api.status(run).requests[0].rounds == rounds and words in str(note.call_args_list)
    assert details(run)["validation_macro_f1_before"] - details(run)["validation_macro_f1"] == pytest.approx(
        lag
    )


def test_an_automatic_recovery_resumes_alike_and_stops_on_no_test_image(equipped, tmp_path):
    twin = shutil.copytree(equipped, tmp_path / "twin")
    settings = (*EQUIPPED, "unlearn.method=ledger")
    with mock.patch.multiple(recovery_budget, TOLERANCE=-100, EARLY_TOLERANCE=-100):
        grid = do("unlearn", equipped, *settings)
        log = CheckpointFolder(twin / "requests" / "0001").log
        for done in (0, 2):  # it is cut off after the first round, and after the third
            with pytest.raises(JobError):
                do(
                    "unlearn",
                    twin,
                    *settings,
                    tamper=lambda e, done=done: None if len(log()) > done else e.reply,
                )
        do("unlearn", twin, *settings)
    assert model_bytes(twin) == model_bytes(equipped) and details(twin) == details(equipped)
    checks = {(e.site, *unpack_reply(e.reply).metrics) for e in grid.exchanges if "split" in e.config}
    assert checks == {("site-1", "validation"), ("site-3", "validation")}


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


def test_auto_removes_a_part_by_the_ledger(trained):
    summary, _ = here(api.unlearn, trained, site="site-1", classes=["3"], method="auto", insist=True)
    assert summary.requests[0].method == "ledger"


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
    with mock.patch.object(Method, "_length", autospec=True, return_value=0) as length:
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
    sign_again(trained)
    unset = [each for each in TINY if not each.startswith("sites.public")]
    for _ in range(2):
        before = snapshot(trained)
        api.run("digits", out=trained, overrides=unset)
        assert snapshot(trained) == before
        api.purge(trained)
