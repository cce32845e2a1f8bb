"""Trains and predicts one class for each image."""

from torch import Tensor
from torch.nn import functional

from iff_fcu_app.ml.tasks.objective import Objective


class ClassificationObjective(Objective):
    """The image is the one unit, and the classes are its choices."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy."""
        return functional.cross_entropy(outputs, targets)

    def predict(self, outputs: Tensor) -> Tensor:
        """Return each class's probability."""
        return outputs.double().softmax(1)

    def logits(self, outputs: Tensor) -> Tensor:
        """Return the `outputs` as one unit."""
        return outputs[:, None]

    def truth(self, targets: Tensor) -> Tensor:
        """Return the `targets` as one unit."""
        return targets[:, None]

    def wanted_outputs(self, targets: Tensor) -> Tensor:
        """Return 1 for each image's class, and 0 for the others."""
        return functional.one_hot(targets, len(self.spec.classes)).float()

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the probabilities and the logits, in fp32 throughout."""
        return {"probabilities": outputs.softmax(1), "logits": outputs}
