"""Negative preference optimisation (Zhang et al., 2024), as a method with its own loss and options.

iff-fcu unlearn RUN --site site-1 --method examples/npo.py:Npo --set options.npo.beta=0.5
"""

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from iff_fcu_app.extend import Method, Section, TrainClient, Weights


class NpoClient(TrainClient):
    """Runs at the leaving site."""

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        # Gradient ascent that fades once the true class is less likely than under the teacher.
        now, before = (
            functional.cross_entropy(self.logits(each, images), labels, reduction="none")
            for each in (model, self.teacher)
        )
        beta: float = self.options.beta
        return -2 / beta * functional.logsigmoid(beta * (now - before)).mean()


class Npo(Method):
    """Runs at the server. Fresh BatchNorm statistics and recovery follow by themselves."""

    needs = ("leaving-site",)

    class Options(Section):
        beta: float = Field(default=1, gt=0)
        steps: int = Field(default=50, ge=1)
        learning_rate: float = Field(default=1e-3, gt=0)

    def forget(self, weights: Weights) -> Weights:
        rate, steps = self.options.learning_rate, self.options.steps
        models = self.fit(weights, [self.leaving], client=NpoClient, learning_rate=rate, steps=steps)
        return models[self.leaving]
