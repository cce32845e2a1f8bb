"""A preset's sites as the baseline reads them: lists of JPEGs. Ray's workers import this."""

from dataclasses import dataclass

import numpy as np
import timm
from torch import nn

from benchmarks import baseline
from benchmarks.timing import Figures
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.metrics import confusion_matrix, pooled, scores
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.dataset import SPLITS


@dataclass(frozen=True)
class Study:
    settings: Settings
    classes: int
    sites: list[dict[str, baseline.Jpegs]]  # by split

    @classmethod
    def of(cls, settings: Settings) -> "Study":
        assignment = Assignment(settings.data, settings.sites, None, lambda *_: None)

        def images(rows: np.ndarray, split: str) -> baseline.Jpegs:
            rows = rows[assignment.split_of[rows] == SPLITS.index(split)]
            files, labels = (
                [assignment.dataset.sources[row] for row in rows],
                assignment.dataset.labels.codes[rows],
            )
            return baseline.Jpegs(files, labels, settings.data.image_size, augment=split == "train")

        return cls(
            settings,
            len(assignment.classes),
            [{s: images(r, s) for s in SPLITS} for r in assignment.rows.values()],
        )

    def model(self) -> nn.Module:
        return timm.create_model(self.settings.model.name, num_classes=self.classes)

    def visit(self, model: nn.Module, site: int) -> int:
        """One site's part of a round. Returns its weight."""
        train, own = self.settings.train, self.sites[site]
        baseline.predict(model, own["validation"], train.batch_size)
        batches = baseline.loader(own["train"], train.local_steps, train.batch_size, train.balance)
        baseline.train(model, batches, train.learning_rate)
        return len(own["train"])

    def figures(self, seconds: float, scored: dict[str, float]) -> Figures:
        train = self.settings.train
        images = train.rounds * len(self.sites) * train.local_steps * train.batch_size
        return {"seconds": seconds, "images/s": images / seconds} | {
            k: scored[k] for k in ("accuracy", "macro_f1")
        }

    def scored(self, model: nn.Module) -> dict[str, float]:
        tests = [site["test"] for site in self.sites]
        answers = [np.array(baseline.predict(model, each, self.settings.train.batch_size)) for each in tests]
        return scores(
            pooled(confusion_matrix(t.labels, a, self.classes) for t, a in zip(tests, answers, strict=True))
        )
