"""FCU (Deng et al., 2024): IFF-FCU without mixup, so no image leaves any site."""

from iff_fcu_app.core.config import Settings
from strategies.iff_fcu import IffFcu


class Fcu(IffFcu):
    """Unlearns as `IffFcu` does, but from the leaving site's own images alone."""

    ablations = ()
    settings_ignored = (
        "unlearn.alpha",
        "unlearn.p-mixup",
        "unlearn.retain-source",
        "unlearn.pool-size",
        "unlearn.pairing",
        "unlearn.mix-schedule",
    )

    @classmethod
    def mixup_source(cls, settings: Settings) -> str | None:
        """Return None whatever the `settings`, because FCU has no mixup."""
        return None
