"""A remaining site's part of an audit: how uncertain the unlearned model's change in its score is."""

import json

import numpy as np
from flwr.common import NDArrays

from clients.site import SiteClient
from iff_fcu_app.core.messages import MODEL, Scalars


class UtilityClient(SiteClient):
    """Compares the unlearned model with its reference models on this site's test patients."""

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Return a loss of 0, the number of test patients, and their share of the change's `variance`.

        The models are paired on each patient, so a patient whom all of them answer alike adds little.

        Args:
            parameters: Is not used. The unlearned model comes from `arrays`, as its references do.
            config: Has the task's `slopes` for each model as JSON, under the model's name.
        """
        test = self.site.splits["test"]
        if not len(test):
            return 0.0, 0, {"variance": 0.0}
        _, patient_of = np.unique(test.groups, return_inverse=True)
        influences = {}
        for name in sorted(config):
            slopes, model = np.array(json.loads(str(config[name]))), self.load(self.arrays[name])
            influences[name] = self.task.influence(slopes, self.answers(model, test), patient_of)
        change = influences.pop(MODEL) - np.mean(list(influences.values()), axis=0)
        return 0.0, len(change), {"variance": float(np.sum(np.sort(change**2)))}
