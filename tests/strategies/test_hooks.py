"""Flower's `start` and its hooks, used as a Flower user would, and what a checkpoint keeps."""

import json
import pickle
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, MetricRecord
from hypothesis import given
from hypothesis.extra import numpy as arrays
from safetensors.torch import load_file

from iff_fcu_app import api, extend
from iff_fcu_app.core import state
from iff_fcu_app.core.messages import packed, to_record, to_weights
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.grid import WatchedGrid
from tests.support.helpers import HEAD, do, in_round, interrupt, model_bytes, rounds_of, snapshot

pytestmark = pytest.mark.usefixtures("brief_audit")

INSIST = "unlearn.insist=true"


@given(
    arrays.arrays(
        arrays.floating_dtypes(endianness="=") | arrays.integer_dtypes(endianness="="),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_our_records_are_flowers_own(array):
    ours, flowers = to_record({"a": array.T}), ArrayRecord({"a": Array(array.T)})
    for found in (ours["a"].numpy(), to_weights(flowers)["a"], to_weights(packed(flowers))["a"]):
        np.testing.assert_array_equal(found, array.T, strict=True)


def test_start_runs_the_whole_method_and_writes_nothing(trained):
    before, seen = snapshot(trained), []
    strategy = extend.load_strategy(grid := WatchedGrid(3), trained, method="fcu", site="site-2")
    result = strategy.start(
        grid,
        ArrayRecord(load_file(trained / "model.safetensors")),
        num_rounds=2,
        evaluate_fn=lambda number, arrays: seen.append(number) or MetricRecord({"arrays": len(arrays)}),
    )
    assert snapshot(trained) == before and seen == list(result.evaluate_metrics_serverapp) == [0, 1, 2]
    assert list(result.train_metrics_clientapp) == list(result.evaluate_metrics_clientapp) == [1, 2]

    do("unlearn", trained, "unlearn.method=fcu", "unlearn.site=site-2", "recover.rounds=2", INSIST)
    torch.testing.assert_close(
        dict(result.arrays.to_torch_state_dict()), load_file(trained / "model.safetensors"), rtol=0, atol=0
    )


FLOWER_STYLE = f"""{HEAD}
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

class Mine(FedAvg):
    def start(self, grid, initial_arrays):
        return super().start(grid, initial_arrays, evaluate_fn=lambda n, _: MetricRecord({{"n": n}}))

    def configure_train(self, server_round, arrays, config, grid):
        config["learning-rate"] /= 10
        config["note"] = f"round {{server_round}}"
        if server_round == 1:
            return list(super().configure_train(server_round, arrays, config, grid))[1:]
        config["server-round"] = server_round
        content = RecordDict({{"arrays": arrays, "config": config}})
        return [Message(content, node, "train") for node in reversed(grid.get_node_ids())]

    def aggregate_train(self, server_round, replies):
        contents = [reply.content for reply in replies]
        images = sum(content["metrics"]["num-examples"] for content in contents)
        return aggregate_arrayrecords(contents[-2:], "num-examples"), MetricRecord({{"images": images}})

    def aggregate_evaluate(self, server_round, replies):
        return MetricRecord({{"worst": min(reply.content["metrics"]["accuracy"] for reply in replies)}})
"""


def test_overridden_hooks_do_what_flower_would(mine, tmp_path):
    mine(FLOWER_STYLE)
    first, second = rounds_of(do("train", tmp_path / "run", "train.strategy=mine:Mine").exchanges)
    assert [[each.site[-1] for each in calls] for calls in (first, second)] == [["2", "3"], ["1", "2", "3"]]
    assert [calls[0].config["learning-rate"] for calls in (first, second)] == pytest.approx([1e-4, 5e-5])
    assert second[0].config["note"] == "round 2" and len({each.config["seed"] for each in second}) == 3

    run = RunFolder(tmp_path / "run")
    sizes = [site.train_size for site in run.manifest().sites.values()]
    expected = np.average([each.returned["fc.bias"] for each in second[1:]], 0, sizes[1:])
    np.testing.assert_allclose(run.current_model()["fc.bias"], expected, atol=1e-7)
    log = run.origin.log()
    assert [(line["images"], line["server_n"]) for line in log] == [(sum(sizes[1:]), 1), (sum(sizes), 2)]
    matrices = [np.array(splits["validation"]) for splits in run.origin.result().evaluation.values()]
    assert log[1]["evaluate_worst"] == pytest.approx(
        min(100 * each.trace() / each.sum() for each in matrices)
    )


@pytest.mark.parametrize(
    ("messages", "words"),
    [("[]", "has called no site in round 1"), ("[Message(content, 2, 'train')]", "to an unknown node")],
)
def test_a_recovery_cannot_call_the_leaving_site_or_nobody(mine, origin, trained, messages, words):
    mine(f"""{HEAD}from flwr.app import Message, RecordDict
class Mine(Method):
    def forget(self, weights): return weights
    def configure_train(self, server_round, arrays, config, grid):
        content = RecordDict({{"arrays": arrays, "config": config}})
        return {messages}
""")
    with pytest.raises(api.JobError, match=words):
        do("unlearn", trained, "unlearn.method=mine:Mine")
    assert model_bytes(trained) == model_bytes(origin)


STATEFUL = f"""{HEAD}
import numpy as np, torch
class Client(TrainClient):
    def fit(self, parameters, config):
        self.site_state["secret"] = "only for the site"
        self.site_state["calls"] = self.site_state.get("calls", torch.zeros(1)) + 1
        return super().fit(parameters, config | {{"steps": int(self.site_state["calls"])}})

class Mine(FedAvg):
    client = Client
    def __init__(self, plan, settings):
        super().__init__(plan, settings)
        self.velocity, self.random = 0, np.random.default_rng(1)
        EXTRA
    def aggregate(self, weights, models):
        mean = self.average(models)
        self.velocity = self.random.random() * self.velocity + self.vector(mean) - self.vector(weights)
        return self.with_vector(mean, self.vector(weights) + self.velocity)
"""


@pytest.mark.parametrize(("extra", "rounds_again"), [("", 1), ("self.own = torch.nn.ReLU()", 3)])
def test_state_at_the_server_and_the_sites_survives_a_resume(mine, tmp_path, caplog, extra, rounds_again):
    mine(STATEFUL.replace("EXTRA", extra))
    settings = ("train.strategy=mine:Mine", "train.rounds=3")
    do("train", tmp_path / "whole", *settings)
    assert RunFolder(tmp_path / "whole").current_model()["bn1.num_batches_tracked"] == 1 + 2 + 3
    interrupt("train", run := tmp_path / "run", *settings, at=lambda e: in_round(3)(e) and e.site == "site-3")
    assert b"only for the site" not in b"".join(snapshot(run).values())
    assert len(rounds_of(do("train", run, *settings).exchanges)) == rounds_again
    assert model_bytes(run) == model_bytes(tmp_path / "whole") and len(RunFolder(run).origin.log()) == 3
    assert ("cannot be saved (ReLU)" in caplog.text) == bool(extra)


def test_a_state_holds_the_usual_values_and_no_code():
    values = {
        "a": np.arange(6.0).reshape(2, 3).T,
        "b": [np.float32(1), {2}, (None, b"x")],
        "c": defaultdict(list),
    }
    np.testing.assert_equal(state.load(state.dump(values)), values)
    record = state.load(state.dump(ArrayRecord({"z": Array(np.ones(2)), "a": Array(np.zeros(1))})))
    assert list(record) == ["z", "a"] and record["z"].numpy().tolist() == [1, 1]
    with pytest.raises(state.UnsavableError):
        state.dump([lambda: 0])
    with pytest.raises(ValueError, match="not allowed"):
        state.load(pickle.dumps(shutil.which))


def test_a_method_may_use_any_name_that_the_manual_does_not_list(mine, trained, tmp_path):
    public = """aggregate aggregate_evaluate aggregate_train average client configure_evaluate configure_train
        in_turn needs recalibrate recalibrates shares vector with_vector history all_leaving forget"""
    names = {name for name in dir(extend.Method) if name[0] != "_"} - set(public.split())
    names |= {
        "learning_rate",
        "rounds",
        "seed",
        "details",
        "training",
        "federation",
        "message",
        "state",
        "spec",
    }
    mine(f"""{HEAD}
class Mine(Method):
    def forget(self, weights):
        for name in {json.dumps(sorted(names))}:
            setattr(self, name, 0.5)
        return weights
""")
    twin = shutil.copytree(trained, tmp_path / "twin")
    do("unlearn", trained, "unlearn.method=mine:Mine", INSIST)
    do("unlearn", twin, "unlearn.method=finetune", INSIST)
    assert model_bytes(trained) == model_bytes(twin)
