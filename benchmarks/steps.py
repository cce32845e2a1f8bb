"""Times the steps themselves against the baseline. It needs torch and timm alone, and runs on any device.

    python -m benchmarks.steps unlearn resnet18 64
    python -m benchmarks.steps unlearn densenet121 224 --device cuda --batch-size 64 --steps 100
    python -m benchmarks.steps fgmp densenet121 224

The images are generated JPEGs of 200 x 150. Each side has a few steps to warm up before it is timed.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from benchmarks import baseline
from benchmarks.timing import Figures, alone, alternate
from iff_fcu_app.ml.batches import Batcher, shuffled_rows
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.training import adam, train
from iff_fcu_app.ml.unlearning.contrastive import cosines, fusion_loss, mixup
from iff_fcu_app.ml.unlearning.fgmp import Fgmp, preserve_memory
from iff_fcu_app.ml.unlearning.frozen import FrozenModel
from iff_fcu_app.ml.unlearning.step import LocalStage
from iff_fcu_app.runtime.environment import ALLOCATOR

IMAGES, CLASSES, RATE = 256, 7, 1e-5
ADAM = SimpleNamespace(betas=(0.9, 0.999), weight_decay=0)
Job = Callable[[int], float]  # takes the steps, and returns a figure that both sides must agree on


def write_jpegs(folder: Path) -> None:
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (IMAGES, 15, 20, 3), np.uint8)):
        Image.fromarray(pixels).resize((200, 150)).save(folder / f"{number}.jpg")


def as_baseline(options: argparse.Namespace, trained: nn.Module, other: nn.Module) -> Job:
    files = sorted(options.folder.iterdir())
    images = baseline.Jpegs(files, [row % CLASSES for row in range(IMAGES)], options.size, augment=True)
    workers = 0 if options.device == "cpu" else 8  # beside a GPU, the cores are free to decode
    batches = partial(baseline.loader, images, batch_size=options.batch_size, workers=workers)
    return {
        "train": lambda steps: baseline.train(copy.deepcopy(trained), batches(steps), RATE),
        "unlearn": lambda steps: baseline.unlearn(trained, other, batches(steps), batches(steps), RATE)[1],
        "fgmp": lambda steps: [norm(baseline.fgmp(other, trained, 0.7)) for _ in range(steps)][-1],
    }[options.job]


def as_ours(options: argparse.Namespace, trained: nn.Module, other: nn.Module, bf16: bool) -> Job:
    device, random = Device(torch.device(options.device), bf16), np.random.default_rng(0)
    spec = SimpleNamespace(
        channels_last=True, mean=baseline.MEAN, std=baseline.STD, sides=(options.size,) * 2
    )
    batcher, order = (
        Batcher(spec, device, options.batch_size),
        shuffled_rows(IMAGES, options.batch_size, random),
    )
    size, files = (options.size, options.size), sorted(options.folder.iterdir())
    cache = batcher.keep_on_device(
        np.array([Image.open(f).resize(size, Image.Resampling.BILINEAR) for f in files])
    )

    def load(model: nn.Module) -> nn.Module:
        return device.place(copy.deepcopy(model), channels_last=True)

    def batch(rows: np.ndarray) -> torch.Tensor:
        return batcher.augmented(batcher.take(cache, rows), ["flip"], random)

    def training(steps: int) -> float:
        model, batches = (
            load(trained),
            ((batch(r), torch.from_numpy(r % CLASSES)) for r in islice(order, steps)),
        )
        optimiser = adam(model, ADAM, RATE)
        return train(
            model, batches, optimiser, lambda m, x, y: functional.cross_entropy(device.logits(m, x), y)
        )

    def unlearning(steps: int) -> float:
        model, frozen = (
            load(trained),
            [FrozenModel(load(each), device, (3, options.size, options.size)) for each in (trained, other)],
        )
        mix = partial(mixup, alpha=0.2, p=0.5, random=random)
        batches = (
            (mix(batch(next(order)), batch(next(order))), n % 10 == 0 or n == steps)
            for n in range(1, steps + 1)
        )
        local_stage = LocalStage(
            *frozen, device, lambda *z: fusion_loss(*cosines(*z), 0.5), Fgmp("paper", 0.7).apply
        )
        return local_stage.run(model, batches, adam(model, ADAM, RATE))["loss"]

    model, start = load(other), load(trained).state_dict()

    def fusing(steps: int) -> float:
        return [preserve_memory(model, start, 0.7) or norm(model) for _ in range(steps)][-1]

    return {"train": training, "unlearn": unlearning, "fgmp": fusing}[options.job]


def norm(model: nn.Module) -> float:
    """Of the first kernel. Reading it also waits for the device."""
    return next(model.parameters()).norm().item()


def timed(side: Callable[..., Job], options: argparse.Namespace, seed: int) -> Figures:
    torch.manual_seed(seed)
    np.random.seed(seed)
    job = side(
        options, *(timm.create_model(options.model, num_classes=CLASSES).to(options.device) for _ in "ab")
    )
    job(options.warm_up)
    began, figure = time.perf_counter(), job(options.steps)
    return {"seconds": time.perf_counter() - began, "norm" if options.job == "fgmp" else "loss": figure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["train", "unlearn", "fgmp"])
    parser.add_argument("model", help="One of timm's.")
    parser.add_argument("size", type=int)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    for name, default in {"batch-size": 32, "steps": 10, "warm-up": 2, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sides = {"baseline": partial(alone, timed, as_baseline, options)}
    native = Device.choose(SimpleNamespace(device=options.device, precision="auto")).bf16
    for name in ["fp32", *["bf16"] * (native and options.job != "fgmp")]:
        sides[name] = partial(
            alone, timed, partial(as_ours, bf16=name == "bf16"), options, environment=ALLOCATOR
        )
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = Path(scratch)
        write_jpegs(options.folder)
        title = (
            f"{options.job}, {options.model} at {options.size} px, {options.steps} steps, on {options.device}"
        )
        alternate(title, sides, options.repeats)


if __name__ == "__main__":
    main()
