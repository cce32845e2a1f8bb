"""What training keeps of each site's updates, for the methods that unlearn from them.

An update is a site's trainable parameters after a round, minus the global model's before it.
"""

import hashlib
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from iff_fcu_app.core.store.files import read_with_checksum, write_with_checksum, writing
from iff_fcu_app.core.weights import Weights, flatten

# How many copies of the model each site has in Origin's history: its first update, its sum, its last model.
COPIES = 3
# The share of a model's distance from the initial weights that its sums may miss. Rounding stays far below.
MOST_UNEXPLAINED = 0.01
# Before a site's name as an array's, since safetensors reserves one name. No site's name begins with a space.
ESCAPE = " "


class UpdateSums:
    """Each site's summed updates, which together lead from the initial weights to one model.

    The sums go on from model to model, through every recovery and all further training.

    Args:
        folder: Where the files lie.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def summed_update(self, site: str) -> Weights:
        """Return the sum of the updates of `site`, each weighted by the site's share in that round's average.

        Under FedAvg, all sites' sums add up to the change that the whole training made.
        """
        return read_with_checksum(self._file("sums", site))

    @property
    def has_sums(self) -> bool:
        """Whether the sums were kept up to the model's last round, and are still there."""
        return (self.folder / "sums").is_dir()

    def add_up_to(self, weights: Weights, initial: Weights) -> bool:
        """Return whether the sums are there, and lead from the `initial` weights to `weights`.

        They do not if any round has combined the sites' models in another way than by their average.
        """
        files = sorted(self.folder.glob("sums/*.safetensors"))
        if not files:
            return False
        names = sorted(read_with_checksum(files[0]))
        unexplained = flatten(weights, names) - flatten(initial, names)
        distance = np.linalg.norm(unexplained)
        for file in files:
            unexplained -= flatten(read_with_checksum(file), names)
        return bool(np.linalg.norm(unexplained) <= MOST_UNEXPLAINED * distance)

    def begin(self, sums: Iterable[tuple[str, Weights]]) -> None:
        """Write the `sums` from before the first round. Each comes after its site's name."""
        for site, summed_update in sums:
            write_with_checksum(self._file("sums-0", site), summed_update)

    def go_on_from(self, earlier: "UpdateSums", sites: Iterable[str], joining: Collection[str] = ()) -> None:
        """Begin with the sums that `sites` have in `earlier`, if it has any. Those `joining` begin with 0."""
        if earlier.has_sums:
            self.begin((site, earlier.summed_update(site)) for site in sites if site not in joining)
            for site in joining:
                other = read_with_checksum(next(earlier.folder.glob("sums/*.safetensors")))
                self.begin([(site, {name: np.zeros_like(array) for name, array in other.items()})])

    def keep(
        self,
        number: int,
        rounds: int,
        before: Weights,
        models: Mapping[str, Weights],
        shares: Mapping[str, float],
        names: Sequence[str],
    ) -> None:
        """Add one round, unless the sums of the round before are missing.

        An interrupted round is repeated, so the previous round's sums stay on disk until this round has been
        checkpointed.

        Args:
            number: The round, counted from 1.
            rounds: The number of rounds that are planned.
            before: The global model that the round started from.
            models: Each site's model at the end of the round.
            shares: Each site's weight in the round's average.
            names: The names of the trainable parameters.
        """
        if not self._is_kept_up_to(number - 1):
            return
        shutil.rmtree(self.folder / f"sums-{number - 2}", ignore_errors=True)
        for site, model in models.items():
            so_far = read_with_checksum(self._file(f"sums-{number - 1}", site))
            total = {
                name: np.asarray(so_far[name] + shares[site] * (model[name] - before[name])) for name in names
            }
            write_with_checksum(self._file(f"sums-{number}", site), total)

    def close(self, rounds: int) -> None:
        """Keep only the sums after all `rounds`. Call this once the last round has been checkpointed."""
        if self._is_kept_up_to(rounds):
            shutil.rmtree(self.folder / "sums", ignore_errors=True)
            with writing(self.folder / "sums"):
                (self.folder / f"sums-{rounds}").rename(self.folder / "sums")
        for folder in self.folder.glob("sums-*"):
            shutil.rmtree(folder)

    def _is_kept_up_to(self, number: int) -> bool:
        return (self.folder / f"sums-{number}").is_dir()

    def _file(self, subfolder: str, site: str) -> Path:
        return self.folder / subfolder / f"{hashlib.sha256(site.encode()).hexdigest()[:16]}.safetensors"


class History(UpdateSums):
    """The record of what each site contributed to the first training, which holds more than the sums."""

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

    def update_norms(self, number: int) -> Weights:
        """Return, by site, the norm of each tensor's update in round `number`, ordered by tensor name."""
        norms = read_with_checksum(self.folder / "norms" / f"{number}.safetensors")
        return {key.removeprefix(ESCAPE): array for key, array in norms.items()}

    def keep(
        self,
        number: int,
        rounds: int,
        before: Weights,
        models: Mapping[str, Weights],
        shares: Mapping[str, float],
        names: Sequence[str],
    ) -> None:
        """Add one round to the sums, and record its norms, the first updates and the last models."""
        if number == 1:
            zeros = {name: np.zeros_like(before[name]) for name in names}
            self.begin((site, zeros) for site in models)
        if not self._is_kept_up_to(number - 1):  # the training began without a history
            return
        super().keep(number, rounds, before, models, shares, names)
        norms = {}
        for site, model in models.items():
            update = {name: np.asarray(model[name] - before[name]) for name in names}
            norms[ESCAPE + site] = np.array(
                [np.linalg.norm(update[name].astype(np.float64)) for name in names]
            )
            if number == 1:
                write_with_checksum(self._file("first", site), update)
            if number == rounds:
                write_with_checksum(self._file("last", site), {name: model[name] for name in names})
        write_with_checksum(self.folder / "norms" / f"{number}.safetensors", norms)
