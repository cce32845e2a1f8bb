"""Writes each round's figures for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Curves:
    """The curves of one model.

    Args:
        folder: The model's folder. TensorBoard names the curves after it.
    """

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # it needs the extra "tensorboard"

        self._writer = SummaryWriter(str(folder))

    def add(self, section: str, number: int, figures: Mapping[str, Any]) -> None:
        """Add the numbers among `figures` as round `number`, under the heading `section`."""
        for name, value in figures.items():
            if isinstance(value, int | float):
                # These describe the model that the round started from, which the round before has made.
                step = number - 1 if name.endswith("_before") else number
                self._writer.add_scalar(f"{section}/{name.removesuffix('_before')}", value, step)
        self._writer.flush()

    def close(self) -> None:
        """End the writer's thread."""
        self._writer.close()
