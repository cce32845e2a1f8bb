"""FCU (Deng et al., 2024): IFF-FCU without mixup, so no image leaves any site."""

from strategies.iff_fcu import IffFcu


class Fcu(IffFcu):
    def mixes(self) -> bool:
        return False
