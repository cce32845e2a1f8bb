import json

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import Strategy

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import to_record, to_weights
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.dispatch import run_job
from strategies.fedavg import FedAvg
from strategies.training_plan import Phase, TrainingPlan
from strategies.transport import federation
from tests.support import plain
from tests.support.grid import WatchedGrid
from tests.support.helpers import do, model_bytes, open_sites, tiny

SGD = ("train.optimiser=sgd", "train.momentum=0.9", "train.weight-decay=5e-4", "train.learning-rate=0.01")


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("train.weighting=equal", "train.schedule=constant", "seed=3"),
        ("train.balance=0.5",),
        (
            *SGD,
            "train.fraction=0.6",
            "train.local-epochs=1",
            "train.schedule=step",
            "train.step-rounds=2",
            "train.rounds=3",
        ),
    ],
)
def test_training_equals_a_plain_loop(tmp_path, overrides):
    do("train", tmp_path, *overrides)
    settings = tiny(*overrides)
    plain.assert_same_model(tmp_path, plain.fedavg(tmp_path, settings, open_sites(settings)))


def test_batchnorm_counters_stay_integers(origin):
    counter = RunFolder(origin).current_model()["bn1.num_batches_tracked"]
    np.testing.assert_array_equal(counter, np.array(2 * 2, dtype=np.int64), strict=True)


def test_flowers_own_loop_drives_the_strategy_to_the_same_model(origin):
    run, grid = RunFolder(origin), WatchedGrid(3)
    sites = federation.Federation(grid, tiny()).for_model(run.spec(), markers={})
    strategy = FedAvg(TrainingPlan(sites, sites.names, [Phase.of_training(tiny(), 2)]), tiny())
    assert isinstance(strategy, Strategy)
    result = strategy.start(grid, to_record(run.initial_weights()), num_rounds=2)
    np.testing.assert_equal(to_weights(result.arrays), run.current_model())
    logged = json.loads((origin / "origin" / "rounds.jsonl").read_text().splitlines()[1])
    assert result.evaluate_metrics_clientapp[1]["accuracy"] == logged["validation_accuracy_before"]


def test_the_seed_alone_decides_the_model(origin, tmp_path):
    do("train", tmp_path / "same")
    do("train", tmp_path / "other", "seed=1")
    assert model_bytes(tmp_path / "same") == model_bytes(origin) != model_bytes(tmp_path / "other")
    assert RunFolder(tmp_path / "other").manifest().sites == RunFolder(origin).manifest().sites


def test_reported_scores_equal_those_of_plain_pytorch(trained):
    do("unlearn", trained, "unlearn.site=site-2")
    model, sites = plain.load(trained).eval(), open_sites(tiny())

    def error(splits):
        with torch.no_grad():
            hits = [model(plain.normalise(trained, s.images)).argmax(1).numpy() == s.labels for s in splits]
        return 100 - 100 * np.concatenate(hits).mean()

    row = api.status(trained).rows[-1]
    assert row.error_forget == pytest.approx(error([sites[1].train]))
    assert row.error_retain == pytest.approx(error([sites[0].train, sites[2].train]))
    assert row.error_test == pytest.approx(error([site.splits["test"] for site in sites]))
    assert row.accuracy == pytest.approx(100 - row.error_test)


def test_a_wrong_number_of_nodes_names_the_flag(tmp_path):
    with pytest.raises(InputError, match="num-supernodes=3"):
        run_job("train", tiny(), RunFolder(tmp_path), WatchedGrid(2))


def test_sites_smaller_than_a_batch_and_with_empty_splits_train(tmp_path):
    overrides = ("data.max-images=24", "sites.count=4", "sites.min-size=1", "sites.alpha=0.1")
    do("run", tmp_path, *overrides, report=True)
    sites = api.status(tmp_path).sites
    assert max(site.train for site in sites) < 16 and min(site.validation for site in sites) == 0
    assert sum(site.train + site.validation + site.test for site in sites) == 24


def test_bf16_trains_to_nearly_the_same_loss_and_stores_fp32(origin, tmp_path):
    do("run", tmp_path, "compute.precision=bf16")
    losses = [
        json.loads((run / "origin/rounds.jsonl").read_text().split("\n")[0])["loss"]
        for run in (origin, tmp_path)
    ]
    assert 0 < abs(losses[0] - losses[1]) < 0.05
    assert {array.dtype.name for array in RunFolder(tmp_path).current_model().values()} == {
        "float32",
        "int64",
    }
