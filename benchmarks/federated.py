"""Federated training by `iff-fcu train`, by the baseline, and by Flower's own FedAvg around the baseline.

    python -m benchmarks.federated --set data.path=FOLDER

All have the same sites, model, batch and steps, and score the validation images in each round. Start-up, the
cache's one decoding and the final scoring are not timed.
"""

import argparse
import copy
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks import baseline
from benchmarks.commands import training
from benchmarks.study import Study
from benchmarks.timing import Figures, alone, alternate
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.ml.device import Device
from iff_fcu_app.runtime.environment import OFFLINE

PRESET = "isic2018-cpu"
TASK = ["model.name=resnet18", "data.image-size=64", "train.rounds=2", "train.schedule=constant"]
TASK += ["train.augment=[flip]"]


def by_baseline(study: Study, seed: int) -> Figures:
    torch.manual_seed(seed)
    model, began = study.model(), time.monotonic()
    for _ in range(study.settings.train.rounds):
        copies = [copy.deepcopy(model) for _ in study.sites]
        sizes = [study.visit(local, site) for site, local in enumerate(copies)]
        model.load_state_dict(baseline.average([local.state_dict() for local in copies], sizes))
    return study.figures(time.monotonic() - began, study.scored(model))


def by_stock_flower(study: Study, seed: int) -> Figures:
    """As in Flower's PyTorch quickstart, with its default of two CPUs for a site."""
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    torch.manual_seed(seed)
    client, server, model, seconds = ClientApp(), ServerApp(), study.model(), []

    @client.query()
    def warm_up(message: Message, context: Context) -> Message:
        study.model()
        return Message(RecordDict(), reply_to=message)

    @client.train()
    def train(message: Message, context: Context) -> Message:
        (local := study.model()).load_state_dict(message.content["arrays"].to_torch_state_dict())
        metrics = MetricRecord({"num-examples": study.visit(local, context.node_config["partition-id"])})
        return Message(
            RecordDict({"arrays": ArrayRecord(local.state_dict()), "metrics": metrics}), reply_to=message
        )

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        while len(nodes := list(grid.get_node_ids())) < len(study.sites):
            time.sleep(0.1)
        grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])
        began, start = time.monotonic(), ArrayRecord(model.state_dict())
        result = FedAvg(fraction_evaluate=0).start(grid, start, study.settings.train.rounds)
        seconds.append(time.monotonic() - began)
        model.load_state_dict(result.arrays.to_torch_state_dict())

    run_simulation(server, client, len(study.sites))
    return study.figures(seconds[0], study.scored(model))


def by_us(study: Study, overrides: list[str], seed: int) -> Figures:
    row = training(PRESET, overrides, seed)[1]
    return study.figures(row["seconds"], row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    study = Study.of(load_settings(PRESET, overrides := [*TASK, "compute.device=cpu", *options.overrides]))
    with tempfile.TemporaryDirectory() as home:
        # So that stock Flower and Ray call nowhere either.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = OFFLINE | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "FLWR_LOG_LEVEL": "ERROR",
        }
        quiet |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        sides = {
            "baseline": partial(alone, by_baseline, study),
            "stock Flower": partial(alone, by_stock_flower, study, environment=quiet),
        }
        for name in ["fp32", *["bf16"] * Device.choose(study.settings.compute).bf16]:
            sides[name] = partial(by_us, study, [*overrides, f"compute.precision={name}"])
        alternate(f"Federated training, with {' '.join(overrides[: len(TASK)])}", sides, options.repeats)


if __name__ == "__main__":
    main()
