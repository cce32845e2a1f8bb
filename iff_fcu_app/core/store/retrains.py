"""The retrained models that serve audits as a reference. Audits with the same remaining sites share them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import reading, write_bytes

SITES = "sites.json"


class Retrains:
    """The retrains of one set of sites. They are numbered from 1, and each has another seed.

    Args:
        parent: The run's folder of retrains.
        sites: The sites that train them, with the digests of their data.
        further: The rounds of each further training that they get after the first training.
    """

    def __init__(self, parent: Path, sites: Mapping[str, str], further: Sequence[int] = ()) -> None:
        self.sites = sites
        self.further = tuple(further)
        self._listing = json.dumps(sites, indent=2, sort_keys=True).encode()
        self.folder = parent / hashlib.sha256(self._listing).hexdigest()[:12]

    def open(self, number: int) -> CheckpointFolder:
        """Return the folder of retrain `number`, ready to be trained or resumed.

        A new one starts from the same retrain with less further training, if such a one is finished.
        """
        if not (self.folder / SITES).exists():
            write_bytes(self.folder / SITES, self._listing)
        checkpoint = self._checkpoint(number, self.further)
        if checkpoint.progress() is None:
            for count in reversed(range(len(self.further))):
                shorter = self._checkpoint(number, self.further[:count])
                if shorter.finished:
                    checkpoint.continue_from(shorter)
                    break
        return checkpoint

    def finished(self) -> list[CheckpointFolder]:
        """Return the folders of the retrains, from number 1 until one is not finished."""
        checkpoints: list[CheckpointFolder] = []
        while True:
            checkpoint = self._checkpoint(len(checkpoints) + 1, self.further)
            if not checkpoint.finished:
                return checkpoints
            checkpoints.append(checkpoint)

    def _checkpoint(self, number: int, further: Sequence[int]) -> CheckpointFolder:
        """Return a retrain's folder. That of retrain 1 after 10 further rounds is named "1+10"."""
        return CheckpointFolder(self.folder / "+".join(map(str, [number, *further])))


def all_retrains(parent: Path) -> list[Retrains]:
    """Return the retrains of every set of sites in `parent`, which is a run's folder of retrains."""
    found = []
    for file in sorted(parent.glob(f"*/{SITES}")):
        with reading(file):
            found.append(Retrains(parent, json.loads(file.read_bytes())))
    return found
