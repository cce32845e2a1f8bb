"""What a purge asks of the sites, what they answer, and what the run folder keeps of it."""

from datetime import datetime

from pydantic import BaseModel

from iff_fcu_app.core.sites import Hex, SiteRegistry


class PurgeOrder(BaseModel, frozen=True):
    """What a machine that holds images is asked to delete.

    Attributes:
        site_registry: Its view of the run, which says what is gone.
        removed: The digests of the versions of its sites' data that hold something removed.
        kept: The digests of the versions that do not.
        markers: The label of each of its sites' markers.
    """

    site_registry: SiteRegistry
    removed: tuple[Hex, ...] = ()
    kept: tuple[Hex, ...] = ()
    markers: dict[str, int] = {}


class Receipt(BaseModel, frozen=True):
    """A site's word that its machine no longer holds anything of what has been removed.

    Attributes:
        site: The site's name. It is empty for the machine of a simulation.
        time: When it had finished, in UTC.
        images: The number of decoded images that it deleted. An earlier job may have dropped them already.
        bytes: The room that this has freed.
    """

    site: str
    time: datetime
    images: int
    bytes: int


class PurgeRecord(BaseModel, frozen=True):
    """The content of a file in purges/.

    Attributes:
        time: When the purge was made, in UTC.
        removed: The sites and parts that had been removed by then.
        receipts: The receipt of each site that was reached.
        unreached: Why each other site gave none.
    """

    time: datetime
    removed: tuple[str, ...]
    receipts: tuple[Receipt, ...] = ()
    unreached: dict[str, str] = {}
