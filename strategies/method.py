"""What unlearning methods share: forget, re-estimate BatchNorm, then recover by FedAvg without the site."""

from abc import abstractmethod

from iff_fcu_app.config import Settings
from iff_fcu_app.core.messages import to_record
from iff_fcu_app.core.weights import Weights
from strategies.fedavg import FedAvg
from strategies.federation import Federation


class Method(FedAvg):
    def __init__(self, federation: Federation, settings: Settings, initial: Weights) -> None:
        super().__init__(federation, settings)
        self.initial = initial  # the weights before any training
        self.leaving = settings.unlearn.site
        self.sites = [site for site in self.sites if site != self.leaving]
        self.rounds = settings.recover.rounds
        self.learning_rate = settings.recover.learning_rate or settings.train.learning_rate
        self.phase, self.title = f"without {self.leaving}", "Recovery"

    @abstractmethod
    def forget(self, weights: Weights) -> Weights:
        """Remove the leaving site's influence from the current model."""

    def prepare(self, weights: Weights) -> Weights:
        return self.recalibrate(self.forget(weights))

    def recalibrate(self, weights: Weights) -> Weights:
        """Replace BatchNorm's statistics outright. Recovery alone would only let the old ones fade."""
        client, record = "clients.recalibrate:RecalibrateClient", to_record(weights)
        replies = self.federation.exchange(
            self.federation.message(site, "train", client, self.seed("recalibrate", site), model=record)
            for site in self.sites
        )
        return self.average(replies, like=weights)
