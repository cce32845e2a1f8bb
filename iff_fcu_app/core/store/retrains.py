"""The reference models that one set of sites has trained. Every audit that leaves those sites shares them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import reading, write_bytes

SITES = "sites.json"


class Retrains:
    def __init__(self, parent: Path, sites: Mapping[str, str], further: Sequence[int] = ()) -> None:
        """`sites` gives the digest of each one's data, and `further` the rounds of each further training."""
        self.further = tuple(further)
        self.sites, self._listing = sites, json.dumps(sites, indent=2, sort_keys=True).encode()
        self.folder = parent / hashlib.sha256(self._listing).hexdigest()[:12]

    def open(self, number: int) -> CheckpointFolder:
        if not (self.folder / SITES).exists():
            write_bytes(self.folder / SITES, self._listing)
        checkpoint = self._checkpoint(number, self.further)
        if checkpoint.progress() is None:
            shorter = (self._checkpoint(number, self.further[:n]) for n in reversed(range(len(self.further))))
            if earlier := next((each for each in shorter if each.finished), None):
                checkpoint.continue_from(earlier)
        return checkpoint

    def finished(self) -> list[CheckpointFolder]:
        checkpoints: list[CheckpointFolder] = []
        while (checkpoint := self._checkpoint(len(checkpoints) + 1, self.further)).finished:
            checkpoints.append(checkpoint)
        return checkpoints

    def _checkpoint(self, number: int, further: Sequence[int]) -> CheckpointFolder:
        return CheckpointFolder(self.folder / "+".join(map(str, [number, *further])))


def all_retrains(parent: Path) -> list[Retrains]:
    found = []
    for file in sorted(parent.glob(f"*/{SITES}")):
        with reading(file):
            found.append(Retrains(parent, json.loads(file.read_bytes())))
    return found
