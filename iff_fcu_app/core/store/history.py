"""What training keeps of each site's updates, for the methods that unlearn from them.

An update is a site's trainable parameters after a round, minus the global model's before it.
"""

import hashlib
import shutil
import time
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
# From this many bytes of parameters on, writing every site's sum in every round would take too long and wear
# out the disk. The sums then wait in memory, and an interruption can cost this many rounds or seconds.
LARGE_MODEL = 20_000_000
ROUNDS_IN_MEMORY, SECONDS_IN_MEMORY = 5, 600


class UpdateSums:
    """Each site's summed updates, which together lead from the initial weights to one model.

    The sums go on from model to model, through every recovery and all further training.

    Args:
        folder: Where the files lie.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._in_memory: dict[str, Weights] = {}
        self._round_in_memory: int | None = None  # None if nothing waits, or while a round is being added
        self._round_on_disk = 0  # whose sums were read last, and which the checkpoint on disk has reached
        self._read_at = 0.0

    def summed_update(self, site: str) -> Weights:
        """Return the sum of the updates of `site`, each weighted by the site's share in that round's average.

        Under FedAvg, all sites' sums add up to the change that the whole training made.
        """
        return read_with_checksum(self._file("sums", site))

    @property
    def has_sums(self) -> bool:
        """Whether the sums were kept up to the model's last round, and are still there."""
        return (self.folder / "sums").is_dir()

    def parameter_names(self) -> list[str]:
        """Return the sorted names of the trainable parameters, or none if there are no sums."""
        file = next(self.folder.glob("sums/*.safetensors"), None)
        return sorted(read_with_checksum(file)) if file else []

    def add_up_to(self, weights: Weights, initial: Weights) -> bool:
        """Return whether the sums are there, and lead from the `initial` weights to `weights`.

        They do not if any round has combined the sites' models in another way than by their average.
        """
        names = self.parameter_names()
        if not names:
            return False
        unexplained = flatten(weights, names) - flatten(initial, names)
        distance = np.linalg.norm(unexplained)
        for file in sorted(self.folder.glob("sums/*.safetensors")):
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

        A large model's sums stay in memory until `flush`, which must come before the round's checkpoint.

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
        if self._round_in_memory != number - 1:
            self._in_memory, self._round_on_disk, self._read_at = {}, number - 1, time.monotonic()
        self._round_in_memory = None

        def total(site: str) -> Weights:
            so_far = self._in_memory.get(site) or read_with_checksum(self._file(f"sums-{number - 1}", site))
            model, share = models[site], shares[site]
            return {name: np.asarray(so_far[name] + share * (model[name] - before[name])) for name in names}

        totals = ((site, total(site)) for site in models)
        if sum(before[name].nbytes for name in names) < LARGE_MODEL:
            self._write(number, totals)
        else:
            self._in_memory.update(totals)
            self._round_in_memory = number

    @property
    def may_wait(self) -> bool:
        """Whether the latest sums are in memory, and may stay there for another round."""
        return (
            self._round_in_memory is not None
            and self._round_in_memory - self._round_on_disk < ROUNDS_IN_MEMORY
            and time.monotonic() - self._read_at < SECONDS_IN_MEMORY
        )

    def flush(self, number: int) -> bool:
        """Write the sums if they wait in memory, and return whether round `number` may be checkpointed.

        It may not if the sums in memory have already taken in some of a later round.
        """
        if self._in_memory and self._round_in_memory == number:
            self._write(number, self._in_memory.items())
            self._in_memory, self._round_in_memory = {}, None
        return not self._in_memory

    def close(self, rounds: int) -> None:
        """Keep only the sums after all `rounds`. Call this once the last round has been checkpointed."""
        self.flush(rounds)
        if self._is_kept_up_to(rounds):
            shutil.rmtree(self.folder / "sums", ignore_errors=True)
            with writing(self.folder / "sums"):
                (self.folder / f"sums-{rounds}").rename(self.folder / "sums")
        for folder in self.folder.glob("sums-*"):
            shutil.rmtree(folder)

    def _write(self, number: int, sums: Iterable[tuple[str, Weights]]) -> None:
        """Write the `sums` after round `number`. Those from which an interrupted job would resume stay."""
        for folder in self.folder.glob("sums-*"):
            if folder.name != f"sums-{self._round_on_disk}":
                shutil.rmtree(folder)
        for site, summed_update in sums:
            write_with_checksum(self._file(f"sums-{number}", site), summed_update)

    def _is_kept_up_to(self, number: int) -> bool:
        return self._round_in_memory == number or (self.folder / f"sums-{number}").is_dir()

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
