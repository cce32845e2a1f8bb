"""What a run was begun with."""

from pydantic import BaseModel

from iff_fcu_app import __version__
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.sites import SiteRecord

FORMAT = 1


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    version: str = __version__
    settings: Settings
    classes: tuple[str, ...]
    sites: dict[str, SiteRecord]
    checkpoint_digest: str | None = None  # of model.checkpoint's file
    strategy_code: str | None = None  # the SHA-256 of train.strategy's file, if that is the user's
    markers: dict[str, int] = {}  # the label of each site's marker; its texture is the site's secret
