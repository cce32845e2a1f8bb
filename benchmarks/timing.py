"""Times several sides of one job in turn, and tells each ratio as a median with its range."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from statistics import median

Figures = Mapping[str, float]


@contextmanager
def inherited(variables: Mapping[str, str]) -> Iterator[None]:
    """The processes that the block starts get these environment `variables`."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def alone(function: Callable, *arguments: object, environment: Mapping[str, str] | None = None):
    """Call `function` in a new process, so that its memory, its allocator and its threads are its own."""
    with inherited(environment or {}), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def alternate(title: str, sides: Mapping[str, Callable[[int], Figures]], repeats: int) -> None:
    """Each side takes the repeat's number as its seed, and returns its `seconds` among other figures."""
    print(title, flush=True)
    runs = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in list(sides)[:: -1 if repeat % 2 else 1]:
            runs[name].append(sides[name](repeat))
    for name, own in runs.items():
        print(f"  {name}: {', '.join(f'{key} {spread([run[key] for run in own])}' for key in own[0])}")
    first, *others = runs
    for name in others:
        ratios = [a["seconds"] / b["seconds"] for a, b in zip(runs[first], runs[name], strict=True)]
        print(f"  seconds of {first} over {name}: {spread(ratios)}", flush=True)


def spread(values: Sequence[float]) -> str:
    return f"{median(values):.4g} ({min(values):.4g} to {max(values):.4g})"
