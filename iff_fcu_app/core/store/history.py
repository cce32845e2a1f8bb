"""What training keeps of each site's updates, for the methods that unlearn from them.

An update is a site's trainable parameters after a round, minus the global model's before it.
"""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from iff_fcu_app.core.store.files import read_with_checksum, write_with_checksum
from iff_fcu_app.core.weights import Weights

COPIES = 3  # of the model, for each site: its first update, its sum, and its last model


class History:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def complete(self) -> bool:
        return (self.folder / "last").is_dir() and (self.folder / "first").is_dir()

    def first_update(self, site: str) -> Weights:
        return read_with_checksum(self._file("first", site))

    def last_model(self, site: str) -> Weights:
        """Its trainable parameters at the end of the last round, before the average."""
        return read_with_checksum(self._file("last", site))

    def summed_update(self, site: str) -> Weights:
        """Each weighted by the site's share. Under FedAvg, all sites' sums add up to the whole training."""
        return read_with_checksum(self._file("sums", site))

    def update_norms(self, number: int) -> Weights:
        """By site, in round `number`: the norm of each tensor's update, in the order of their names."""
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
        """A round may be repeated, so the last one's sums stay until the next one has been checkpointed."""
        earlier = f"sums-{number - 1}"
        if number > 1 and not (self.folder / earlier).is_dir():  # the training began without a history
            return
        shutil.rmtree(self.folder / f"sums-{number - 2}", ignore_errors=True)
        norms = {}
        for site, model in models.items():
            update = {name: np.asarray(model[name] - before[name]) for name in names}
            norms[site] = np.array([np.linalg.norm(update[name].astype(np.float64)) for name in names])
            so_far = read_with_checksum(self._file(earlier, site)) if number > 1 else dict.fromkeys(names, 0)
            total = {name: np.asarray(so_far[name] + shares[site] * update[name]) for name in names}
            write_with_checksum(self._file("sums" if number == rounds else f"sums-{number}", site), total)
            if number == 1:
                write_with_checksum(self._file("first", site), update)
            if number == rounds:
                write_with_checksum(self._file("last", site), {name: model[name] for name in names})
        write_with_checksum(self.folder / "norms" / f"{number}.safetensors", norms)

    def drop_partial_sums(self) -> None:
        """Once the last round is checkpointed."""
        for folder in self.folder.glob("sums-*"):
            shutil.rmtree(folder)

    def _file(self, part: str, site: str) -> Path:
        return self.folder / part / f"{hashlib.sha256(site.encode()).hexdigest()[:16]}.safetensors"
