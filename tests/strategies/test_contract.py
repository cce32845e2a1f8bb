"""What holds for every method, and what each declares."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from iff_fcu_app import api
from iff_fcu_app.core import registry
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.registry import METHODS
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support import plain
from tests.support.helpers import (
    EQUIPPED,
    ROOT,
    TINY,
    do,
    flags,
    model_bytes,
    noise,
    of_clinic,
    snapshot,
    tiny,
)

pytestmark = pytest.mark.usefixtures("brief_audit")

NPO = f"{ROOT}/examples/npo:Npo"


ALL = [*(name for name in METHODS if name not in ("auto", "exact")), NPO]
# These two do nothing but recover: one is the control, and the other has done its work in training.
ONLY_RECOVERING = ("finetune", "ffmu")


@pytest.fixture(scope="module")
def finetuned(training, tmp_path_factory):
    run = shutil.copytree(training[0], tmp_path_factory.mktemp("finetuned") / "run")
    do("unlearn", run, *EQUIPPED, "unlearn.method=finetune")
    return model_bytes(run)


@pytest.mark.parametrize("method", ["auto", *(name for name in ALL if name != "finetune")])
def test_with_the_defaults_a_method_differs_from_finetune_by_its_own_step(
    training, finetuned, tmp_path, method
):
    origin, settings = training[0], (*EQUIPPED, f"unlearn.method={method}")
    settings += ("options.npo.steps=2",) * (method == NPO)
    if method == "ffmu":
        settings += ("train.strategy=ffmu",)
        do("train", origin := tmp_path / "origin", *settings)
    run, idle = (shutil.copytree(origin, tmp_path / name) for name in ("run", "idle"))
    do("unlearn", run, *settings)
    assert model_bytes(run) != finetuned

    # Some methods also recover in their own way, which alone would make them differ from finetune.
    kind = registry.find("method", "ledger" if method == "auto" else method)
    with mock.patch.object(kind, "forget", lambda self, weights: weights):
        do("unlearn", idle, *settings)
    assert (model_bytes(run) == model_bytes(idle)) == (method in ONLY_RECOVERING)


@pytest.mark.parametrize(("method", "rate"), [*((name, "auto") for name in ALL), ("iff-fcu", 3e-4)])
def test_contract(training, tmp_path, method, rate):
    needs, origin = registry.find("method", method).needs, training[0]
    settings = (*EQUIPPED, f"unlearn.method={method}", f"unlearn.learning-rate={rate}", "recover.rounds=2")
    settings += ("options.npo.steps=2",) * (method == NPO)
    if "ffmu-training" in needs:
        settings += ("train.strategy=ffmu",)
        do("train", origin := tmp_path / "origin", *settings)
    run, twin = (shutil.copytree(origin, tmp_path / name) for name in ("run", "twin"))
    if not {"history", "sums"} & set(needs):
        shutil.rmtree(run / "origin" / "history")
    exchanges = do("unlearn", run, *settings).exchanges

    # The same bytes again, although the twin is interrupted in its recovery.
    checkpoint = twin / "requests" / "0001"
    with pytest.raises(JobError):
        do(
            "unlearn",
            twin,
            *settings,
            tamper=lambda e: None if (checkpoint / "rounds.jsonl").exists() else e.reply,
        )
    do("unlearn", twin, *settings)
    assert model_bytes(run) == model_bytes(twin) != model_bytes(origin)

    before, after = RunFolder(origin).current_model(), RunFolder(run).current_model()
    assert {k: (v.dtype, v.shape) for k, v in after.items()} == {
        k: (v.dtype, v.shape) for k, v in before.items()
    }
    assert all(np.isfinite(array).all() for array in after.values())
    assert all((array > 0).all() for name, array in after.items() if name.endswith("running_var"))
    assert plain.load(run).eval()(torch.randn(4, 3, 16, 16, generator=torch.manual_seed(0))).isfinite().all()

    training_at = [e for e in exchanges if e.kind == "train"]
    removed = next(
        n for n, e in enumerate(training_at) if e.client == "RecalibrateClient" or "validate" in e.config
    )
    assert any(e.site == "site-2" for e in training_at[:removed]) == ("leaving-site" in needs)
    assert {e.site for e in training_at[removed:]} == {"site-1", "site-3"}
    assert sum("validate" in e.config for e in training_at) == 2 * (4 if method == "retrain" else 2)
    assert any(e.client == "ShareImagesClient" for e in exchanges) == (method == "iff-fcu")


@pytest.mark.parametrize("method", ["federaser", "mode", "puf"])
def test_a_removed_site_never_trains_in_a_later_request(equipped, method):
    do("unlearn", equipped, *EQUIPPED, "unlearn.site=site-1", "unlearn.method=finetune")
    grid = do("unlearn", equipped, *EQUIPPED, f"unlearn.method={method}", "options.puf.mode=regular")
    assert [e.kind for e in grid.exchanges if e.site == "site-1"] == ["query"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--method", "fukd"], ["public images", "unlearn.public-path=FOLDER", "sites.public-share"]),
        (["--method", "fukd", "--set", "unlearn.public-path=nowhere"], ["nowhere"]),
        (["--method", "fukd", "--set", "unlearn.public-path=run"], ["holds 0 JPEG"]),
        (["--method", "ffmu"], ["its own scheme", "train.strategy=ffmu"]),
        (["--method", "not", "--set", "recover.rounds=0"], ["until it has recovered"]),
        (["--method", "puf", "--set", "options.puf.rte=1"], ["Did you mean 'options.puf.rate'"]),
        (["--method", "puf", "--set", "options.puf.rate=-1"], ["options.puf.rate = -1", "at least 0"]),
        (["--method", "puf", "--set", "options.puf.rate=true"], ["not an on/off setting"]),
        (["--method", "puf", "--set", "options.puf.rate=nan"], ["finite"]),
        (["--method", "puf", "--set", "options.puf=2"], ["options.METHOD.KEY"]),
        (["--method", "puf", "--set", "options.pfu.rate=1"], ["options.pfu", "Unknown method"]),
        (["--set", "options.iff-fcu.alpha=1"], ["no options", "under 'unlearn'"]),
        (["--set", "train.strategy=ffmu"], ["train.strategy = 'fedavg' (not 'ffmu')"]),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_before_any_work(command, trained, arguments, words):
    before = snapshot(trained)
    status, out, err = command("unlearn", trained, "--site", "site-1", *arguments)
    assert (status, out) == (2, "") and all(word in err for word in words), err
    assert snapshot(trained) == before


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["unlearn.method=upga", "train.history=false"], "train.history = true"),
        (["unlearn.method=federaser", "model.checkpoint=best.pt"], "trained elsewhere"),
        (["unlearn.method=ffmu"], "train.strategy=ffmu"),
        (["train.strategy=fedprox"], "Choose from: fedavg, ffmu"),
    ],
)
def test_run_refuses_an_unmet_need_before_it_trains(command, tmp_path, overrides, words):
    status, _, err = command("run", *flags(*TINY, *overrides))
    assert status == 2 and words in err and not list(tmp_path.iterdir())


def test_what_needs_origin_or_its_history_is_refused_once_that_is_gone(equipped):
    do("unlearn", equipped, *EQUIPPED, "unlearn.site=site-1", "unlearn.method=finetune")
    for method in ("fukd", "upga"):
        with pytest.raises(InputError, match="a site has left since"):
            do("unlearn", equipped, *EQUIPPED, f"unlearn.method={method}")
    shutil.rmtree(equipped / "origin" / "history")  # as in a run from before there was one
    with pytest.raises(InputError, match="the run keeps none"):
        do("unlearn", equipped, *EQUIPPED, "unlearn.method=federaser")


def test_named_sites_give_no_public_image_so_fukd_takes_a_folder(clinic, tmp_path):
    settings = (*of_clinic(clinic), "sites.public-share=0.3", "unlearn.method=fukd", "unlearn.insist=true")
    do("train", run := tmp_path / "run", *settings)
    assert sum(site.train + site.validation + site.test for site in api.status(run).sites) == 90
    with pytest.raises(InputError, match=r"public-path=FOLDER\.$"):
        do("unlearn", run, *settings)
    with pytest.raises(InputError, match="holds 90 of the sites' own images"):
        do("unlearn", run, *settings, f"unlearn.public-path={clinic.parent}")
    models = []
    for seed in (100, 200):
        folder = noise(tmp_path / str(seed) / "a.png", seed).parent
        do("unlearn", run, *settings, f"unlearn.public-path={folder}")
        models.append(model_bytes(run))
    assert models[0] != models[1]


def test_the_record_spells_out_the_options_and_only_they_redo_a_request(equipped):
    settings = (*EQUIPPED, "unlearn.method=puf")
    do("unlearn", equipped, *settings)
    assert RunFolder(equipped).latest().record.settings.options["puf"].keys() == {"rate", "mode"}
    same = ("options.puf.mode=special", "options.not.layers=2", "unlearn.alpha=2")
    assert not do("unlearn", equipped, *settings, *same).exchanges
    assert do("unlearn", equipped, *settings, "options.puf.rate=0.01").exchanges
    assert tiny("options.puf.rate=1e-2").options["puf"]["rate"] == 0.01


@pytest.mark.parametrize(
    ("method", "own_keys"),
    [
        ("retrain", []),
        ("scratch", ["recover.rounds"]),
        ("puf", ["recover.rounds", "recover.learning-rate", "options.puf.rate"]),
        ("fukd", ["unlearn.public-path", "recover.rounds", "recover.learning-rate", "options.fukd.epochs"]),
        ("ledger", ["unlearn.drift", "recover.rounds", "recover.learning-rate"]),
    ],
)
def test_a_method_declares_the_settings_that_decide_its_model(method, own_keys):
    settings = tiny(f"unlearn.method={method}", "recover.learning-rate=0.1", "options.puf.rate=1")
    assert registry.deciding_settings(settings).keys() == {"unlearn.site", "unlearn.method", *own_keys}


def test_the_drift_decides_only_an_automatic_strength_and_mixup_decides_nothing_in_fcu():
    automatic, fixed, fcu = (
        registry.deciding_settings(tiny(change)).keys()
        for change in ("unlearn.learning-rate=auto", "unlearn.learning-rate=1e-4", "unlearn.method=fcu")
    )
    assert automatic - fixed == {"unlearn.drift"}
    mixup = ("alpha", "p-mixup", "retain-source", "pool-size", "pairing", "mix-schedule")
    assert automatic - fcu == {f"unlearn.{key}" for key in mixup}


@pytest.mark.parametrize(("method", "rounds"), [("retrain", 5), ("scratch", 3), ("finetune", 5)])
def test_an_open_request_shows_the_rounds_that_its_method_plans(trained, method, rounds):
    do("train-more", trained, "train-more.to-round=5")
    with pytest.raises(JobError):
        do(
            "unlearn",
            trained,
            f"unlearn.method={method}",
            tamper=lambda e: None if e.kind == "train" else e.reply,
        )
    assert api.status(trained).requests[0].rounds == rounds
