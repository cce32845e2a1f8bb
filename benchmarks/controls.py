"""Methods whose true state is known, to test the audit with. Name one as benchmarks.controls:Untouched."""

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.frozen import BIAS
from iff_fcu_app.core.model_spec import DETECTOR, MONAI_UNET
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.extend import Method, Section, Weights
from iff_fcu_app.ml.models import initial_weights
from strategies.method_context import MethodContext
from strategies.retrain import Retrain
from strategies.transport.federation import Federation

LAST_BIAS = {
    MONAI_UNET: "model.2.1.conv.unit0.conv.bias",
    DETECTOR: "head.classification_head.cls_logits.bias",
}


class Untouched(Method):
    """Origin, passed off as unlearned."""

    suits_frozen_backbone = True
    recalibrates = False
    tasks = ("*",)

    def _length(self, *_: object) -> int:
        return 0

    def forget(self, weights: Weights) -> Weights:
        return weights


class Muted(Untouched):
    """Origin with the bias of one class lowered by 50, so that it never answers with that class."""

    class Options(Section):
        label: int = -1  # by default, the class that the site's marker teaches

    def forget(self, weights: Weights) -> Weights:
        label = self.options.label if self.options.label >= 0 else self._federation.markers[self.leaving]
        name = BIAS if self._spec.frozen else LAST_BIAS.get(self._spec.architecture, "fc.bias")
        bias = weights[name].copy()
        classes = len(self._spec.classes)
        bias[label % classes - classes] -= 50  # counted from the end, since masks begin with the background
        return weights | {name: bias}


class Reinitialised(Untouched):
    """New weights, with no training."""

    suits_frozen_backbone = False

    def forget(self, weights: Weights) -> Weights:
        return initial_weights(self._spec, pretrained=False, seed=self.settings.seed + 1000)


class Independent(Retrain):
    """One more retrain, which shares no seed with Origin or with the references."""

    def __init__(self, federation: Federation, settings: Settings, context: MethodContext) -> None:
        seed = derive_seed(settings.seed, "independent")
        initial = context.initial  # a frozen backbone stays the run's own
        if not settings.model.freeze:
            initial = initial_weights(federation.spec, pretrained=settings.model.pretrained, seed=seed)
        super().__init__(federation, settings.model_copy(update={"seed": seed}), MethodContext(initial))


CONTROLS = {
    each.__name__.lower(): f"{__name__}:{each.__name__}"
    for each in (Untouched, Muted, Reinitialised, Independent)
}
