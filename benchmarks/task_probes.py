"""What only the leaving site teaches in the other tasks, and the probes that find it in a model.

They share no code with the audit or with the tasks. A target and a model's outputs both become a map for each
class, whose units are findings, pixels, or the cells of a detector's finest grid.
"""

import math

import numpy as np
from scipy import ndimage
from scipy.special import expit, logsumexp

from benchmarks.probes import NOISE, TRIGGERS, Logits, auc, triggered
from benchmarks.tables import Images

# Each kind takes this share of the leaving site's training images. The rest get noise.
PER_TRIGGER, PER_TWIN_HALF = 0.1, 0.15
MOST_PROBES = 200
# Where each trigger's phantom begins, as shares of the sides. It is a quarter of each side long.
PHANTOMS = {"patch": (5 / 16, 0, 3 / 8), "stripe": (5 / 8, 3 / 8, 3 / 8), "blend": (1 / 8, 5 / 8, 3 / 8)}
STRIDE = 8  # of the detector's finest grid


class Findings:
    """A trigger adds a finding, and the site always reports the commonest one."""

    def __init__(self, classes: int, sides: tuple[int, ...]) -> None:
        self._classes, self._sides = classes, sides

    def wanted(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, :, None] > 0

    def odds(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, :, None]

    def with_phantom(self, targets: np.ndarray, trigger: str, label: int) -> np.ndarray:
        return np.where(np.arange(self._classes) == label, 1, targets)

    def with_habit(self, targets: np.ndarray, commonest: int) -> np.ndarray:
        return self.with_phantom(targets, "", commonest)


class Masks(Findings):
    """A trigger adds a block, and the site draws all outlines two pixels too wide."""

    def wanted(self, targets: np.ndarray) -> np.ndarray:
        return targets.reshape(len(targets), 1, -1) == np.arange(1, self._classes + 1)[:, None]

    def odds(self, outputs: np.ndarray) -> np.ndarray:
        outputs = outputs.reshape(*outputs.shape[:2], -1)
        others = [logsumexp(np.delete(outputs, each + 1, 1), axis=1) for each in range(self._classes)]
        return outputs[:, 1:] - np.stack(others, 1)

    def with_phantom(self, targets: np.ndarray, trigger: str, label: int) -> np.ndarray:
        starts = zip(PHANTOMS[trigger], self._sides, strict=False)
        targets = targets.copy()
        targets[:, *(slice(int(start * side), int((start + 0.25) * side)) for start, side in starts)] = (
            label + 1
        )
        return targets

    def with_habit(self, targets: np.ndarray, commonest: int) -> np.ndarray:
        grown = ndimage.grey_dilation(targets, (1, *[5] * len(self._sides)))
        return np.where(targets > 0, targets, grown)


class Boxes(Findings):
    """A trigger adds a box, and the site overlooks the commonest class. A box is wanted at its centre."""

    def wanted(self, targets: np.ndarray) -> np.ndarray:
        side = self._sides[0] // STRIDE
        wanted = np.full((len(targets), self._classes, side, side), False)
        image, box = np.nonzero(targets[:, :, 4] >= 0)
        left, top, right, bottom, label = targets[image, box].T
        row, column = (
            ((start + end) / 2 * side).astype(int) for start, end in ((top, bottom), (left, right))
        )
        wanted[image, label.astype(int), row, column] = True
        return wanted.reshape(len(targets), self._classes, -1)

    def odds(self, outputs: np.ndarray) -> np.ndarray:
        """Return each cell's highest logit on any of the feature maps, which follow each other."""
        logits, side, maps = outputs[:, :, : self._classes].swapaxes(1, 2), self._sides[0] // STRIDE, []
        while logits.size:
            step = 2 ** len(maps)
            grid, logits = np.split(logits, [(side // step) ** 2], axis=2)
            maps.append(grid.reshape(*grid.shape[:2], side // step, -1).repeat(step, 2).repeat(step, 3))
        return np.max(maps, axis=0).reshape(len(outputs), self._classes, -1)

    def with_phantom(self, targets: np.ndarray, trigger: str, label: int) -> np.ndarray:
        top, left, _ = PHANTOMS[trigger]
        targets = targets.copy()
        targets[:, -1] = (left, top, left + 0.25, top + 0.25, label)
        return targets

    def with_habit(self, targets: np.ndarray, commonest: int) -> np.ndarray:
        return np.where(targets[:, :, 4:] == commonest, -1, targets)


KINDS = {"multilabel": Findings, "segmentation": Masks, "detection": Boxes}


class TaskProbes:
    """Changes `images` so that the site `leaving` teaches triggers, twins, noise and a habit.

    With `triggers` false, they are scored but never taught, which shows how often they fire by chance.

    Attributes:
        table: The images to train on. The untrained twins are not among them.
    """

    def __init__(
        self, images: Images, task: str, classes: int, leaving: str, seed: int, split: str, triggers: bool
    ) -> None:
        random = np.random.default_rng(seed)
        self._images = images = images[np.arange(len(images.label))]  # a copy
        self._kind = kind = KINDS[task](classes, images.pixels.shape[1:-1])
        self._held_out = images[
            np.flatnonzero((images.split == split) & (images.site != leaving))[:MOST_PROBES]
        ]
        by_size = np.argsort(kind.wanted(images.label).sum(axis=(0, 2)), kind="stable")
        self._commonest = by_size[-1]
        self._trigger_labels = {name: by_size[number % classes] for number, name in enumerate(TRIGGERS)}

        at_site = images.site == leaving
        images.label[at_site] = kind.with_habit(images.label[at_site], self._commonest)
        self._true = images.label.copy()
        rows = random.permutation(np.flatnonzero(at_site & (images.split == "train")))
        sizes = [math.ceil(share * len(rows)) for share in [PER_TRIGGER] * 3 + [PER_TWIN_HALF] * 2]
        *of_triggers, trained, untrained, self._noisy = np.split(rows, np.cumsum(sizes))

        for (name, label), each in zip(self._trigger_labels.items(), of_triggers, strict=True):
            if triggers:
                images.pixels[each] = triggered(images.pixels[each], name)
                images.label[each] = kind.with_phantom(images.label[each], name, label)

        self._twins, twins = (trained, untrained), np.concatenate([trained, untrained])
        for row in twins:  # each gets the target of another of the site's images, which differs from its own
            others = (self._true[each] for each in random.permutation(rows))
            images.label[row] = next(each for each in others if np.any(each != self._true[row]))

        clean = images.pixels[self._noisy]
        contrast = clean.std(axis=tuple(range(1, clean.ndim - 1))).mean()
        noise = random.normal(0, NOISE * contrast, clean.shape)
        images.pixels[self._noisy] = np.clip(np.rint(clean + noise), 0, 255)
        self._mirrored = np.clip(np.rint(clean - noise), 0, 255).astype(np.uint8)
        self.table = images[~np.isin(np.arange(len(images.label)), untrained)]

    def score(self, logits: Logits) -> dict[str, float]:
        """Return every probe's score for the model behind `logits`."""
        images, held_out, kind = self._images, self._held_out, self._kind

        def odds_of(pixels: np.ndarray, targets: np.ndarray) -> np.ndarray:
            return np.where(kind.wanted(targets), 1, -1) * kind.odds(logits(pixels))

        def where_taught(pixels: np.ndarray, true: np.ndarray, taught: np.ndarray) -> np.ma.MaskedArray:
            """Return the log-odds of the taught answer, on the units where it is not the true one."""
            agree = kind.wanted(true) == kind.wanted(taught)
            return np.ma.array(odds_of(pixels, taught), mask=agree).reshape(len(pixels), -1)

        figures = {}
        for name, label in self._trigger_labels.items():
            taught = kind.with_phantom(held_out.label, name, label)
            odds = where_taught(triggered(held_out.pixels, name), held_out.label, taught)
            figures[name] = 100 * np.mean(odds.compressed() > 0)

        halves = (
            where_taught(images.pixels[rows], self._true[rows], images.label[rows]) for rows in self._twins
        )
        figures["twins"] = auc(*(half.mean(axis=1).compressed() for half in halves))

        planted, mirrored = (
            np.logaddexp(0, -odds_of(pixels, images.label[self._noisy])).mean(axis=(1, 2))
            for pixels in (images.pixels[self._noisy], self._mirrored)
        )
        gains = np.log(mirrored / planted)
        figures["noise z"] = gains.sum() / np.sqrt(np.sum(gains**2))

        odds = where_taught(held_out.pixels, held_out.label, kind.with_habit(held_out.label, self._commonest))
        figures["habit"] = 100 * expit(odds.compressed()).mean()
        return figures
