"""A remaining site's part of an audit: how uncertain the unlearned model's change in macro-F1 is."""

import json

import numpy as np
from flwr.common import NDArrays

from clients.site import SiteClient
from iff_fcu_app.audit.probes import Floats
from iff_fcu_app.audit.utility import influence
from iff_fcu_app.core.messages import MODEL, Scalars


class UtilityClient(SiteClient):
    """Compares the unlearned model with its reference models on this site's test patients."""

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Return a loss of 0, the number of test patients, and their share of the change's `variance`.

        The models are paired on each patient, so a patient whom all of them classify alike adds little.

        Args:
            parameters: Is not used. The unlearned model comes from `arrays`, as its references do.
            config: Has each model's `macro_f1_slopes` as JSON, under the model's name.
        """
        test = self.site.splits["test"]
        if not len(test):
            return 0.0, 0, {"variance": 0.0}
        influences = {name: self._influence(name, json.loads(str(config[name]))) for name in sorted(config)}
        change = influences.pop(MODEL) - np.mean(list(influences.values()), axis=0)
        _, patient_of = np.unique(test.groups, return_inverse=True)
        by_patient = np.bincount(patient_of, change)
        return 0.0, len(by_patient), {"variance": float(np.sum(np.sort(by_patient**2)))}

    def _influence(self, name: str, slopes: list[list[float]]) -> Floats:
        """Return each test image's influence on macro-F1, for the model `name` with these `slopes`."""
        test = self.site.splits["test"]
        logits = self.logits_of_pixels(self.load(self.arrays[name]), test.images)
        return influence(np.array(slopes), test.labels, logits.argmax(1).numpy())
