"""The content of manifest.json, which records what a run was begun with."""

from datetime import datetime

from pydantic import BaseModel

from iff_fcu_app import __version__
from iff_fcu_app.core.config import StoredSettings
from iff_fcu_app.core.sites import Hex, SiteRecord

FORMAT = 2


class Manifest(BaseModel, frozen=True):
    """The settings and the data that a run was begun with.

    Attributes:
        format: The number of the run folder's format.
        version: The release of iff-fcu that began the run.
        settings: The settings of the first training.
        classes: The classes, in the order of the model's outputs.
        sites: What each site reported about its data.
        checkpoint_digest: The SHA-256 of the file `model.checkpoint`, if Origin was imported from one.
        strategy_code: The SHA-256 of the file of `train.strategy`, if that Strategy is a user's own.
        markers: The label of each site's marker. The marker's texture is the site's secret.
        run_id: The run's random name, by which the sites know it. A run has one once it has a chain.
        upgraded: When a run that began without a chain was given one.
        first_format: The format that such a run began with.
    """

    format: int = FORMAT
    version: str = __version__
    settings: StoredSettings
    classes: tuple[str, ...]
    sites: dict[str, SiteRecord]
    checkpoint_digest: str | None = None
    strategy_code: str | None = None
    markers: dict[str, int] = {}
    run_id: Hex = ""
    upgraded: datetime | None = None
    first_format: int | None = None
