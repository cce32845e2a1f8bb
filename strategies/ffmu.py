"""FFMU (Che et al., 2023) at a request. Its training is meant to suffice, so only recovery follows."""

from strategies import ffmu_training
from strategies.finetune import Finetune


class Ffmu(Finetune):
    needs = ("ffmu-training",)

    class Options(ffmu_training.Ffmu.Options):
        pass
