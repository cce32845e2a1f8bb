"""What the run folder keeps of each exported model, so that a later request can list the copies to recall."""

from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from iff_fcu_app.core.store.audit_record import Basis


class ExportRecord(BaseModel, frozen=True):
    """The content of a file in exports/.

    Attributes:
        number: The export's place among the run's exports, from 1.
        time: When it was made, in UTC.
        path: The file that was written.
        card: The model card beside it.
        recipient: The operator's own text from `--to`, which may be empty.
        version: The place of the model among all that have been the current one, from 1.
        model: The SHA-256 of the model.safetensors that was exported.
        sha256: The SHA-256 of the file that was written.
        difference: The largest difference between that file's probabilities and those of `predict`.
        requests: The basis in that model of each request that had been served by then, by its number.
        recalled: When the operator confirmed that all copies are deleted.
    """

    number: int
    time: datetime
    path: Path
    card: Path
    recipient: str
    version: int
    model: str
    sha256: str
    difference: float
    requests: dict[int, Basis]
    recalled: datetime | None = None

    @property
    def described(self) -> str:
        """The file's name, its day and its recipient."""
        recipient = f", for {self.recipient}" if self.recipient else ""
        return f"{self.path.name} of {self.time:%Y-%m-%d}{recipient}"
