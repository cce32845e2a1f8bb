"""FFMU (Che et al., 2023) as an unlearning method. `strategies.ffmu_training` has its training."""

from strategies import ffmu_training
from strategies.finetune import Finetune


class Ffmu(Finetune):
    """Runs only the recovery, because FFMU's way of training is meant to make unlearning unnecessary."""

    needs = ("ffmu-training",)

    class Options(ffmu_training.Ffmu.Options):
        """The settings under `options.ffmu`, which are those of FFMU's training."""
