"""What the server hands a method, beside the model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.metrics import Evaluation
from iff_fcu_app.core.store.history import History, UpdateSums
from iff_fcu_app.core.store.ridge_sums import Contribution, RidgeSums
from iff_fcu_app.core.weights import Weights


@dataclass(frozen=True)
class MethodContext:
    """What the server knows of a run, beside the current model, for a method to use.

    Attributes:
        initial: The weights from before any training.
        history: The sites' updates, as the first training recorded them.
        sums: The sites' summed updates in the current model, if they describe its weights.
        public_images: Loads the public images.
        digests: The digest of every site's data. No site's data may be used as public images.
        further: The number of rounds in each further training so far.
        before: The current model's evaluation, which an automatic recovery tries to match.
        sizes: The number of training images of each site that is in the model.
        untrained: The leaving parts that have no training image.
        title: What the progress display calls the rounds, in place of the method's own title.
        ridge_sums: With a frozen backbone, the files of the sites' sums.
        contributions: With a frozen backbone, what each site has contributed to the current head.
    """

    initial: Weights
    history: History | None = None
    sums: UpdateSums | None = None
    public_images: Callable[[], NDArray[np.uint8]] | None = None
    digests: Collection[str] = ()
    further: Sequence[int] = ()
    before: Evaluation = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    untrained: Collection[str] = ()
    title: str = ""
    ridge_sums: RidgeSums | None = None
    contributions: Mapping[str, Contribution] = field(default_factory=dict)
