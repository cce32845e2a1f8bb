"""Flower's own Strategies and mods, against their formulas in float64."""

import shutil

import numpy as np
import pytest

from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support import plain
from tests.support.helpers import (
    HEAD,
    TINY,
    do,
    flags,
    in_round,
    interrupt,
    model_bytes,
    open_sites,
    rounds_of,
    tiny,
)

pytestmark = pytest.mark.usefixtures("brief_audit")

FEDADAM = ("train.strategy=flwr.serverapp.strategy:FedAdam", "options.fedadam.eta=0.003")
LOCAL_DP = (
    "train.mods=[flwr.clientapp.mod:LocalDpMod]",
    *(f"options.localdpmod.{each}" for each in ("clipping-norm=0.5", "epsilon=2", "delta=1e-5")),
)


def stock(name, **options):
    keys = (f"options.{name.lower()}.{key.replace('_', '-')}={value}" for key, value in options.items())
    return (f"train.strategy=flwr.serverapp.strategy:{name}", *keys)


def adam(memory, number, before, models, mean):
    memory["m"] = 0.9 * memory.get("m", 0) + 0.1 * (mean - before)
    memory["v"] = 0.99 * memory.get("v", 0) + 0.01 * (mean - before) ** 2
    rate = 0.003 * np.sqrt(1 - 0.99 ** (number + 1)) / (1 - 0.9 ** (number + 1))
    return before + rate * memory["m"] / (np.sqrt(memory["v"]) + 1e-3)


def yogi(memory, number, before, models, mean):
    squares, v = (mean - before) ** 2, memory.get("v", 0)
    memory["m"] = 0.9 * memory.get("m", 0) + 0.1 * (mean - before)
    memory["v"] = v - 0.01 * squares * np.sign(v - squares)
    return before + 0.02 * memory["m"] / (np.sqrt(memory["v"]) + 1e-3)


def momentum(memory, number, before, models, mean):
    memory["m"] = 0.5 * memory.get("m", 0) + before - mean
    return before - memory["m"]


def median(memory, number, before, models, mean):
    return np.median(models, axis=0)


def assert_follows(formula, rounds, sizes, final=None):
    memory, following = {}, [*(calls[0].arrays["model"] for calls in rounds[1:]), final]
    for number, (calls, after) in enumerate(zip(rounds, following, strict=True), 1):
        models = np.array([each.returned["fc.weight"] for each in calls], np.float64)
        mean = np.average(models, 0, [sizes[each.site].train_size for each in calls])
        expected = formula(memory, number, calls[0].arrays["model"]["fc.weight"], models, mean)
        if after:
            np.testing.assert_allclose(after["fc.weight"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        (FEDADAM, adam),
        (stock("FedYogi", eta=0.02), yogi),
        (stock("FedAvgM", server_momentum=0.5), momentum),
        (stock("FedMedian"), median),
    ],
)
def test_a_strategy_follows_its_formula_and_resumes_to_the_same_bytes(tmp_path, settings, formula):
    settings = (*settings, "train.rounds=3")
    rounds, run = rounds_of(do("train", tmp_path / "run", *settings).exchanges), RunFolder(tmp_path / "run")
    assert_follows(formula, rounds, run.manifest().sites, run.current_model())
    counter = run.current_model()["bn1.num_batches_tracked"]
    np.testing.assert_array_equal(counter, np.array(3 * 2, dtype=np.int64), strict=True)
    assert not run.sums_of(run.origin)  # so the ledger cannot claim to subtract a site

    interrupt("train", tmp_path / "resumed", *settings, at=in_round(3))
    assert len(rounds_of(do("train", tmp_path / "resumed", *settings).exchanges)) == 1
    assert model_bytes(tmp_path / "resumed") == model_bytes(run.path)


def test_krum_takes_the_model_that_is_nearest_to_another(tmp_path):
    (calls,) = rounds_of(do("train", tmp_path, *stock("Krum"), "train.rounds=1").exchanges)
    flat = [
        np.concatenate([array.ravel() for array in each.returned.values()], dtype=float) for each in calls
    ]
    nearest = [min(np.linalg.norm(one - other) for other in flat if other is not one) for one in flat]
    best = [each.returned for each, distance in zip(calls, nearest, strict=True) if distance == min(nearest)]
    model = RunFolder(tmp_path).current_model()
    assert any(all(np.array_equal(model[name], each[name]) for name in model) for each in best)


@pytest.mark.parametrize(("settings", "mu"), [(stock("FedAvg"), 0), (stock("FedProx", proximal_mu=10), 10)])
def test_flowers_fedavg_is_ours_and_fedprox_adds_its_term(origin, tmp_path, settings, mu):
    do("train", tmp_path, *settings)
    expected = plain.fedavg(tmp_path, tiny(), open_sites(tiny()), mu=mu).fc.weight.detach().numpy()
    without = RunFolder(origin).current_model()["fc.weight"]
    error = np.abs(RunFolder(tmp_path).current_model()["fc.weight"] - expected).mean()
    assert error < 1e-6 and (np.abs(without - expected).mean() > 1e-5) == bool(mu)


def test_it_trains_the_recovery_and_the_retrains_each_with_new_momentum_and_valid_statistics(tmp_path):
    grid = do("run", tmp_path, *FEDADAM, "recover.rounds=2", "audit.retrains=1", "unlearn.insist=true")
    rounds, run = rounds_of(grid.exchanges), RunFolder(tmp_path)
    assert [len(calls) for calls in rounds] == [3, 3, 2, 2, 2, 2]
    for start in (0, 2, 4):
        assert_follows(adam, rounds[start : start + 2], run.manifest().sites)

    do("train", tmp_path / "bold", *stock("FedAdam", eta=3), "train.rounds=1")
    model = RunFolder(tmp_path / "bold").current_model()
    assert all((array > 0).all() for name, array in model.items() if name.endswith("running_var"))


def test_a_retrain_after_further_training_is_the_run_that_never_had_the_site(clinic, tmp_path):
    settings = (
        "data.format=table",
        f"data.path={clinic}",
        "sites.split=column",
        *FEDADAM,
        "train.fraction=0.4",
    )
    for run, nodes in (("removed", 3), ("never", 2)):  # the second has one site in each round
        do("train", tmp_path / run, *settings, "unlearn.site=Graz", nodes=nodes)
        do("train-more", tmp_path / run, *settings, "train-more.to-round=4", nodes=nodes)
        if run == "removed":
            request = ("unlearn.site=Graz", "unlearn.method=retrain", "unlearn.insist=true")
            interrupt("unlearn", tmp_path / run, *settings, *request, at=in_round(2))
            do("unlearn", tmp_path / run, *settings, *request)
            clinic.write_text(
                "".join(row for row in clinic.read_text().splitlines(True) if ",Graz," not in row)
            )
    assert model_bytes(tmp_path / "removed") == model_bytes(tmp_path / "never")


@pytest.mark.parametrize("bases", ["FedAvg, FedAdam", "FedAdam"])
def test_a_class_that_extends_one_of_flowers_is_that_strategy(mine, tmp_path, bases):
    mine(f"{HEAD}from flwr.serverapp.strategy import FedAdam\nclass Mine({bases}): pass")
    grid = do("train", tmp_path / "run", "train.strategy=mine:Mine", "options.mine.eta=0.003")
    run = RunFolder(tmp_path / "run")
    assert_follows(adam, rounds_of(grid.exchanges), run.manifest().sites, run.current_model())


def test_a_wrapper_with_client_side_clipping_and_its_own_sampling_resumes(mine, tmp_path):
    mine("""from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping as Dp, FedAvgM
class Mine(Dp):
    def __init__(self, norm: float):
        super().__init__(FedAvgM(0.7, server_momentum=0.5), 1e-3, norm, 2)
""")
    settings = ("train.strategy=mine:Mine", "options.mine.norm=0.01", "train.rounds=3")
    settings += ("train.mods=[flwr.clientapp.mod:fixedclipping_mod]",)
    rounds = rounds_of(do("train", tmp_path / "run", *settings).exchanges)
    assert [len(calls) for calls in rounds] == [2, 2, 2]
    assert np.linalg.norm(update_of(rounds[0][0])) == pytest.approx(0.01, rel=1e-3)
    interrupt("train", tmp_path / "resumed", *settings, at=in_round(3))
    do("train", tmp_path / "resumed", *settings)
    assert model_bytes(tmp_path / "resumed") == model_bytes(tmp_path / "run")


def update_of(exchange):
    sent, returned = exchange.arrays["model"], exchange.returned
    return np.concatenate([(returned[n] - sent[n]).ravel() for n in sent if sent[n].dtype.kind == "f"])


def test_local_dp_clips_and_adds_its_noise_in_training_and_recovery(tmp_path):
    grid = do("train", tmp_path / "clipped", *LOCAL_DP, "options.localdpmod.sensitivity=0", "train.rounds=1")
    norms = [np.linalg.norm(update_of(each)) for each in rounds_of(grid.exchanges)[0]]
    assert norms == pytest.approx([0.5] * 3, rel=1e-4)

    settings = (
        *LOCAL_DP,
        "options.localdpmod.sensitivity=0.02",
        "unlearn.method=finetune",
        "unlearn.insist=true",
    )
    do("train", tmp_path / "run", *settings)
    twin = shutil.copytree(tmp_path / "run", tmp_path / "twin")
    updates = [update_of(each) for each in rounds_of(do("unlearn", tmp_path / "run", *settings).exchanges)[0]]
    sigma = 0.02 * np.sqrt(2 * np.log(1.25 / 1e-5)) / 2
    assert [update.std() for update in updates] == pytest.approx([sigma] * 2, rel=0.02)
    assert abs(np.corrcoef(updates)[0, 1]) < 0.03
    do("unlearn", twin, *settings)
    assert model_bytes(twin) == model_bytes(tmp_path / "run")


def test_a_real_sites_noise_does_not_follow_from_the_seed_that_the_server_knows(clinic, tmp_path):
    rows, nodes = clinic.read_text().splitlines(True), {}
    for site in ("Graz", "Zürich"):
        (table := clinic.with_name(f"{site}.csv")).write_text(
            "".join([rows[0], *(r for r in rows if site in r)])
        )
        nodes[site] = {"site": site, "data-path": str(table)}
    settings = (*LOCAL_DP, "options.localdpmod.sensitivity=0.02", "data.format=table", "train.rounds=1")
    updates = []
    for run in ("one", "other"):
        grid = do("train", tmp_path / run, *settings, "compute.connection=real", nodes=nodes)
        updates.append(update_of(rounds_of(grid.exchanges)[0][0]))
    assert abs(np.corrcoef(updates)[0, 1]) < 0.03
    assert list(grid.exchanges[-1].call.content["arrays"]) == ["packed"]  # each array is a request of its own


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (stock("FedAdan"), "Did you mean 'FedAdam'"),
        (stock("FedAdam", beta1=0.5), "Did you mean 'options.fedadam.beta-1'"),
        (stock("FedAdam", eta="much"), "options.fedadam.eta = 'much'"),
        (stock("QFedAvg"), "options.qfedavg.client-learning-rate has no default"),
        (stock("FedXgbBagging"), "XGBoost"),
        (stock("DifferentialPrivacyServerSideFixedClipping"), "needs the argument 'strategy'"),
        (["train.strategy=flwr.server.strategy:FedAdam"], "Use a Strategy from flwr.serverapp.strategy"),
        (["train.strategy=mine:Reversed"], "before FedAdam"),
        (["train.mods=[flwr.client.mod:secaggplus_mod]"], "hides each site's update"),
        (["train.mods=[flwr.client.mod:LocalDpMod]"], "Use a mod from flwr.clientapp.mod"),
        (["train.mods=[LocalDpMod]"], "as module:name"),
        (LOCAL_DP, "options.localdpmod.sensitivity has no default"),
        ([*LOCAL_DP, "options.localdpmod.sensitivity=-1"], "non-negative"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(command, mine, tmp_path, overrides, words):
    mine(f"{HEAD}from flwr.serverapp.strategy import FedAdam\nclass Reversed(FedAdam, FedAvg): pass")
    status, _, err = command("train", "--out", "run", *flags(*TINY, *overrides))
    assert status == 2 and words in err and not (tmp_path / "run").exists(), err
