"""Trains and predicts any number of findings in each image."""

import torch
from torch import Tensor
from torch.nn import functional

from iff_fcu_app.ml.tasks.objective import Objective


class MultiLabelObjective(Objective):
    """Each class is a unit, which is absent or present."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the binary cross-entropy, as the mean over the classes."""
        return functional.binary_cross_entropy_with_logits(outputs, targets.to(outputs.dtype))

    def predict(self, outputs: Tensor) -> Tensor:
        """Return each class's probability."""
        return outputs.double().sigmoid()

    def logits(self, outputs: Tensor) -> Tensor:
        """Return 0 for each class's absence, and its output for its presence."""
        return torch.stack([torch.zeros_like(outputs), outputs], dim=2)

    def truth(self, targets: Tensor) -> Tensor:
        """Return the `targets`."""
        return targets.long()

    def wanted_outputs(self, targets: Tensor) -> Tensor:
        """Return the `targets`."""
        return targets.float()

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the probabilities and the logits, in fp32 throughout."""
        return {"probabilities": outputs.sigmoid(), "logits": outputs}
