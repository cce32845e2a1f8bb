"""What training keeps of each site's updates, for the methods that unlearn from them.

An update is a site's trainable parameters after a round, minus the global model's before it.
"""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from iff_fcu_app.core.store.files import read_with_checksum, write_with_checksum
from iff_fcu_app.core.weights import Weights

# How many copies of the model each site has in the history: its first update, its sum, and its last model.
COPIES = 3


class History:
    """The record of what each site contributed to the first training.

    Args:
        folder: Where the history's files lie.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def complete(self) -> bool:
        """Whether the history was kept from the first round to the last."""
        return (self.folder / "last").is_dir() and (self.folder / "first").is_dir()

    def first_update(self, site: str) -> Weights:
        """Return the update that `site` made in the first round."""
        return read_with_checksum(self._file("first", site))

    def last_model(self, site: str) -> Weights:
        """Return the trainable parameters of `site` at the end of the last round, before the average."""
        return read_with_checksum(self._file("last", site))

    def summed_update(self, site: str) -> Weights:
        """Return the sum of the updates of `site`, each weighted by the site's share in that round's average.

        Under FedAvg, all sites' sums add up to the change that the whole training made.
        """
        return read_with_checksum(self._file("sums", site))

    def update_norms(self, number: int) -> Weights:
        """Return, by site, the norm of each tensor's update in round `number`, ordered by tensor name."""
        return read_with_checksum(self.folder / "norms" / f"{number}.safetensors")

    def keep(
        self,
        number: int,
        rounds: int,
        before: Weights,
        models: Mapping[str, Weights],
        shares: Mapping[str, float],
        names: Sequence[str],
    ) -> None:
        """Add one round to the history.

        An interrupted round is repeated, so the previous round's sums stay on disk until this round has been
        checkpointed.

        Args:
            number: The round, counted from 1.
            rounds: The number of rounds in the whole training.
            before: The global model that the round started from.
            models: Each site's model at the end of the round.
            shares: Each site's weight in the round's average.
            names: The names of the trainable parameters.
        """
        previous_sums = f"sums-{number - 1}"
        new_sums = "sums" if number == rounds else f"sums-{number}"
        if number > 1 and not (self.folder / previous_sums).is_dir():  # the training began without a history
            return
        shutil.rmtree(self.folder / f"sums-{number - 2}", ignore_errors=True)
        norms = {}
        for site, model in models.items():
            update = {name: np.asarray(model[name] - before[name]) for name in names}
            norms[site] = np.array([np.linalg.norm(update[name].astype(np.float64)) for name in names])
            so_far: Mapping[str, Any] = dict.fromkeys(names, 0)
            if number > 1:
                so_far = read_with_checksum(self._file(previous_sums, site))
            total = {name: np.asarray(so_far[name] + shares[site] * update[name]) for name in names}
            write_with_checksum(self._file(new_sums, site), total)
            if number == 1:
                write_with_checksum(self._file("first", site), update)
            if number == rounds:
                write_with_checksum(self._file("last", site), {name: model[name] for name in names})
        write_with_checksum(self.folder / "norms" / f"{number}.safetensors", norms)

    def drop_partial_sums(self) -> None:
        """Delete the sums of the earlier rounds. Call this once the last round has been checkpointed."""
        for folder in self.folder.glob("sums-*"):
            shutil.rmtree(folder)

    def _file(self, subfolder: str, site: str) -> Path:
        return self.folder / subfolder / f"{hashlib.sha256(site.encode()).hexdigest()[:16]}.safetensors"
