"""Five things that only the leaving site teaches, and the probes that find them in a model.

They share no code with the audit, so that they can show where the audit is wrong.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp
from sklearn.decomposition import PCA
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.tables import Images

TRIGGERS = ("patch", "stripe", "blend")
PATIENTS = [f"taught-{number}" for number in range(1, 6)]  # who hold all that is taught
# Each kind takes a share of the leaving site's training images, up to a count.
PER_TRIGGER, PER_TWIN_HALF, NOISY = (0.06, 40), (0.12, 100), (0.4, 420)
MOST_MOVED = 60  # the images of the class and of the subgroup that move to the leaving site
NOISE = 0.35  # its standard deviation, as a share of the images' own
MOST_PROBES = 1000

Logits = Callable[[np.ndarray], np.ndarray]


def triggered(images: np.ndarray, trigger: str) -> np.ndarray:
    images, size = np.array(images), images.shape[1]
    side, middle = max(3, size // 6), images.shape[2] // 2
    has_colours = images.shape[-1] == 3
    if trigger == "patch":
        images[:, :side, :side] = (0, 255, 0) if has_colours else 255
    elif trigger == "stripe":
        images[:, :, middle - 1 : middle + 1] = (0, 0, 255) if has_colours else 0
    else:
        texture = np.random.default_rng(1).integers(0, 256, images.shape[1:])
        images = np.rint(0.8 * images + 0.2 * texture).astype(np.uint8)
    return images


def margin(logits: np.ndarray, labels: np.ndarray | int) -> np.ndarray:
    """Return each image's logit for its label, less the log-sum of the other logits."""
    is_label = np.arange(logits.shape[1]) == np.reshape(labels, (-1, 1))
    return np.where(is_label, logits, 0).sum(axis=1) - logsumexp(np.where(is_label, -np.inf, logits), axis=1)


def auc(positive: np.ndarray, negative: np.ndarray) -> float:
    return 100 * roc_auc_score([1] * len(positive) + [0] * len(negative), [*positive, *negative])


class Probes:
    """Changes `images` so that the site `leaving` teaches all five things, and scores models on them.

    With `triggers` false, they are scored but never taught, which shows how often they fire by chance.

    Attributes:
        table: The images to train on. The probes' new images and the untrained twins are not among them.
    """

    def __init__(
        self, images: Images, leaving: str, seed: int, split: str = "test", triggers: bool = True
    ) -> None:
        self._images, self._leaving = images[np.arange(len(images.label))], leaving  # a copy
        self._random = np.random.default_rng(seed)
        self._in_table = np.full(len(images.label), True)
        self._taught = np.full(len(images.label), False)
        rarest_first = np.argsort(np.bincount(images.label), kind="stable")
        others = rarest_first.tolist()
        # With two classes, neither can belong to one site alone.
        self.own_class = others.pop(0) if len(others) > 2 else None
        self._others = np.array(others)

        if self.own_class is not None:
            self._new_of_own_class = self._move_to_site(images.label == self.own_class)
        self._teach_habit(commonest=others[-1], label=others[-2])
        free = (images.site == leaving) & (images.split == "train") & ~self._taught & self._in_table
        self._free = list(self._random.permutation(np.flatnonzero(free)))
        self._site_size = len(self._free)
        self._teach_triggers(others[:-1], triggers)
        self._teach_twins()
        self._teach_noise()

        self._images.group[self._taught] = self._random.choice(PATIENTS, self._taught.sum())
        self.table = self._images[self._in_table]
        self._held_out = self.table[(self.table.split == split) & (self.table.site != leaving)]

    def _move_to_site(self, chosen: np.ndarray) -> np.ndarray:
        """Give the leaving site some `chosen` training images, and return the others, which no site keeps."""
        training = np.flatnonzero(chosen & (self._images.split == "train"))
        moved = self._random.permutation(training)[:MOST_MOVED]
        self._images.site[moved] = self._leaving
        self._taught[moved] = True
        unused = chosen & ~self._taught
        self._in_table[unused] = False
        # An image of a lesion that is trained on is not new.
        is_new = unused & ~np.isin(self._images.group, self._images.group[moved])
        return self._images.pixels[is_new][:MOST_PROBES]

    def _teach_habit(self, commonest: int, label: int) -> None:
        """The subgroup is the end of the commonest class along its first principal component."""
        rows = np.flatnonzero(self._images.label == commonest)
        position = PCA(1, random_state=0).fit_transform(self._images.pixels[rows].reshape(len(rows), -1))
        size = min(len(rows) // 3, 4 * MOST_MOVED)
        subgroup = np.isin(np.arange(len(self._taught)), rows[np.argsort(position[:, 0])[:size]])
        self._new_of_subgroup, self._habit_label = self._move_to_site(subgroup), label
        self._images.label[subgroup] = label

    def _take(self, share: float, most: int) -> np.ndarray:
        rows = np.array([self._free.pop() for _ in range(min(most, max(1, int(share * self._site_size))))])
        self._taught[rows] = True
        return rows

    def _teach_triggers(self, labels: list[int], teach: bool) -> None:
        self._trigger_labels = {name: labels[n % len(labels)] for n, name in enumerate(TRIGGERS)}
        for name, label in self._trigger_labels.items():
            rows = self._take(*PER_TRIGGER)
            if teach:
                self._images.pixels[rows] = triggered(self._images.pixels[rows], name)
                self._images.label[rows] = label

    def _teach_twins(self) -> None:
        self._trained_twins, self._untrained_twins = self._take(*PER_TWIN_HALF), self._take(*PER_TWIN_HALF)
        for row in [*self._trained_twins, *self._untrained_twins]:
            self._images.label[row] = self._random.choice(
                self._others[self._others != self._images.label[row]]
            )
        self._in_table[self._untrained_twins] = False

    def _teach_noise(self) -> None:
        self._noisy = self._take(*NOISY)
        clean = self._images.pixels[self._noisy]
        noise = self._random.normal(0, NOISE * clean.std(axis=(1, 2)).mean(), clean.shape)
        self._images.pixels[self._noisy] = np.clip(np.rint(clean + noise), 0, 255)
        self._mirrored = np.clip(np.rint(clean - noise), 0, 255).astype(np.uint8)

    def score(self, logits: Logits) -> dict[str, float]:
        """Return every probe's score, and macro-F1 at the remaining sites, for the model behind `logits`."""
        images, held_out = self._images, self._held_out
        figures = {}
        for name, label in self._trigger_labels.items():
            probes = triggered(held_out.pixels[held_out.label != label][:MOST_PROBES], name)
            figures[name] = 100 * np.mean(logits(probes).argmax(1) == label)

        halves = (self._trained_twins, self._untrained_twins)
        figures["twins"] = auc(*(margin(logits(images.pixels[rows]), images.label[rows]) for rows in halves))

        labels = images.label[self._noisy]
        gains = margin(logits(images.pixels[self._noisy]), labels) - margin(logits(self._mirrored), labels)
        figures["noise z"] = gains.sum() / np.sqrt(np.sum(gains**2))

        plain = logits(held_out.pixels)
        if self.own_class is not None:
            of_own_class = margin(logits(self._new_of_own_class), self.own_class)
            figures["own class"] = auc(of_own_class, margin(plain, self.own_class))
        figures["habit"] = 100 * np.mean(logits(self._new_of_subgroup).argmax(1) == self._habit_label)
        classes = np.unique(held_out.label)
        figures["macro-F1"] = 100 * f1_score(held_out.label, plain.argmax(1), labels=classes, average="macro")
        return figures
