"""Measures what a model costs: its seconds, its bytes and its compute."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.store.checkpoint_folder import Progress
from strategies.transport.federation import Federation


class CostMeter:
    """Counts what passes in time and through `federation` from now on, on top of the costs in `so_far`."""

    def __init__(self, federation: Federation, so_far: Progress) -> None:
        self._federation = federation
        self._at_zero = self._readings() - (so_far.seconds, so_far.bytes_sent or 0, so_far.compute or 0)

    def added_to(self, progress: Progress) -> Progress:
        """Return `progress` with the costs that have been counted until now."""
        seconds, bytes_sent, compute = (self._readings() - self._at_zero).tolist()
        costs = {"seconds": seconds, "bytes_sent": round(bytes_sent), "compute": round(compute, 2)}
        return progress.model_copy(update=costs)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Count nothing that the block does."""
        before = self._readings()
        yield
        self._at_zero += self._readings() - before

    def _readings(self) -> NDArray[np.float64]:
        return np.array([time.monotonic(), self._federation.bytes_sent, self._federation.compute])
