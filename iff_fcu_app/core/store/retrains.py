"""The reference models that one set of sites has trained. Every audit that leaves those sites shares them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from iff_fcu_app.core.store.files import reading, write_bytes
from iff_fcu_app.core.store.stage import Stage

SITES = "sites.json"


class Retrains:
    def __init__(self, parent: Path, sites: Mapping[str, str], further: Sequence[int] = ()) -> None:
        """`sites` gives the digest of each one's data, and `further` the rounds of each further training."""
        self.further = tuple(further)
        self.sites, self._listing = sites, json.dumps(sites, indent=2, sort_keys=True).encode()
        self.folder = parent / hashlib.sha256(self._listing).hexdigest()[:12]

    def open(self, number: int) -> Stage:
        if not (self.folder / SITES).exists():
            write_bytes(self.folder / SITES, self._listing)
        stage = self._stage(number, self.further)
        if stage.progress() is None:
            shorter = (self._stage(number, self.further[:n]) for n in reversed(range(len(self.further))))
            if earlier := next((each for each in shorter if each.finished), None):
                stage.begin_as(earlier)
        return stage

    def finished(self) -> list[Stage]:
        stages: list[Stage] = []
        while (stage := self._stage(len(stages) + 1, self.further)).finished:
            stages.append(stage)
        return stages

    def _stage(self, number: int, further: Sequence[int]) -> Stage:
        return Stage(self.folder / "+".join(map(str, [number, *further])))


def all_retrains(parent: Path) -> list[Retrains]:
    found = []
    for file in sorted(parent.glob(f"*/{SITES}")):
        with reading(file):
            found.append(Retrains(parent, json.loads(file.read_bytes())))
    return found
