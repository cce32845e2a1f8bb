"""The ledger, and then IFF-FCU's local step. docs/benchmarks.md measures it. It is not built in."""

from iff_fcu_app.core.weights import Weights
from strategies.iff_fcu import IffFcu
from strategies.ledger import Ledger


class LedgerFirst(IffFcu, Ledger):
    needs = (*IffFcu.needs, *Ledger.needs)
    Options = Ledger.Options

    def forget(self, weights: Weights) -> Weights:
        return IffFcu.forget(self, Ledger.forget(self, weights))
