"""scikit-learn's embedded 8x8 digits."""

import numpy as np
from sklearn.datasets import load_digits

from iff_fcu_app.config import DataSettings
from iff_fcu_app.data.dataset import Dataset

WHITE = 16


def read(settings: DataSettings) -> Dataset:
    digits = load_digits()
    return Dataset(
        sources=list(np.rint(digits.images * (255 / WHITE)).astype(np.uint8)),
        labels=digits.target.astype(np.int64),
        groups=None,
        classes=tuple(str(name) for name in digits.target_names),
        notes=("data.path is ignored, since data.format = 'digits'.",) if settings.path else (),
    )
