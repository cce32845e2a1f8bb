"""Where the images to mix in come from, how they are paired, and what crosses the network."""

import shutil

import numpy as np
import pytest
import torch

from clients import iff_fcu
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.public import public_images
from iff_fcu_app.ml.unlearning.contrastive import mixup
from tests.support import plain
from tests.support.helpers import EQUIPPED, FIXED, do, model_bytes, open_sites, tiny

pytestmark = pytest.mark.usefixtures("brief_audit")


@pytest.fixture
def mixes(monkeypatch):
    """The forget batch, its partners and the strength, in each step."""
    seen = []

    def spy(forget, retain, **keywords):
        seen.append((forget, retain, keywords["strength"]))
        return mixup(forget, retain, **keywords)

    monkeypatch.setattr(iff_fcu, "mixup", spy)
    return seen


def found_in(batch, pixels, run):
    """For each image of the batch, its row in `pixels`, or -1."""
    distances = torch.cdist(batch.flatten(1).double(), plain.normalise(run, pixels).flatten(1).double())
    return torch.where(distances.min(1).values < 0.01, distances.argmin(1), -1).numpy()


def on_the_wire(grid):
    for exchange in grid.exchanges:
        for message in (exchange.call, exchange.reply):
            for record in message.content.array_records.values():
                yield from ((name, array.numpy().tobytes()) for name, array in record.items())
            for record in (
                *message.content.config_records.values(),
                *message.content.metric_records.values(),
            ):
                yield from ((k, v if isinstance(v, bytes) else str(v).encode()) for k, v in record.items())


@pytest.mark.parametrize(
    ("source", "part", "rate"),
    [
        ("brokered", 0, 1e-4),
        ("public", 0, 1e-4),
        ("local", 0, "auto"),
        ("public", 1, "auto"),
        ("local", 1, 1e-4),
    ],
)
def test_only_brokering_puts_an_image_in_any_message(equipped, mixes, source, part, rate):
    settings = (*EQUIPPED, f"unlearn.retain-source={source}", f"unlearn.learning-rate={rate}")
    settings += ("unlearn.classes=[3,4]",) * part
    sites, public = open_sites(tiny(*EQUIPPED)), public_images(tiny(*EQUIPPED), ())
    grid = do("unlearn", equipped, *settings)

    splits = [split.images for site in sites for split in site.splits.values()]
    middles = {image[8].tobytes() for image in np.concatenate([*splits, public])}
    wire, weights = list(on_the_wire(grid)), plain.load(equipped).state_dict()
    others = b"".join(content for name, content in wire if name not in weights)
    assert any(row in others for row in middles) == (source == "brokered")
    if source != "brokered":
        # Nor in another encoding: all is text but the weights, and their inputs' moments or filters.
        assert others.isascii() and max(len(c) for name, c in wire if name not in weights) < 10_000
        for name, content in wire:
            if (array := weights.get(name)) is not None and len(content) != array.nbytes:
                inputs = 3 * 7 * 7 if name == "conv1.weight" else array.shape[1] if array.ndim > 1 else 0
                assert rate == "auto" and len(content) == 4 * inputs**2

    own = sites[1].train
    expected = {
        "brokered": np.concatenate([sites[0].train.images, sites[2].train.images]),
        "public": public,
        "local": own.images[~np.isin(own.labels, [3, 4])] if part else own.images,
    }[source]
    forget = own.images[np.isin(own.labels, [3, 4])] if part else own.images
    assert len(mixes) == 3
    for images, mixup_samples, _ in mixes:
        assert found_in(images, forget, equipped).min() >= 0
        assert found_in(mixup_samples, expected, equipped).min() >= 0


@pytest.mark.parametrize("source", ["public", "local"])
def test_nearest_pairs_by_the_trained_models_features_and_never_with_itself(
    training, equipped, mixes, source
):
    options = (f"unlearn.retain-source={source}", "unlearn.pairing=nearest", "unlearn.pool-size=1000")
    do("unlearn", equipped, *EQUIPPED, *FIXED, *options)  # which pairs by Origin as it stands
    own, model = open_sites(tiny(*EQUIPPED))[1].train.images, plain.load(training[0]).eval().double()
    pool = own if source == "local" else public_images(tiny(*EQUIPPED), ())
    z, of_pool = (
        model.forward_features(plain.normalise(equipped, x).double()).mean((2, 3)) for x in (own, pool)
    )
    cosines = torch.cosine_similarity(z[:, None], of_pool[None], dim=2).detach().numpy()
    if source == "local":
        np.fill_diagonal(cosines, -1)
    for images, mixup_samples, _ in mixes:
        rows, chosen = found_in(images, own, equipped), found_in(mixup_samples, pool, equipped)
        np.testing.assert_allclose(cosines[rows, chosen], cosines[rows].max(1), atol=1e-6)
    assert np.ptp(cosines[rows], axis=1).min() > 1e-4


def test_the_schedule_lowers_the_partners_share_step_by_step(origin, trained, mixes, tmp_path):
    do("unlearn", trained, "unlearn.mix-schedule=decay", "unlearn.steps=4")
    do("unlearn", twin := shutil.copytree(origin, tmp_path / "twin"), "unlearn.steps=4")
    assert [strength for *_, strength in mixes] == [1, 0.75, 0.5, 0.25, 1, 1, 1, 1]
    assert model_bytes(trained) != model_bytes(twin)
    forget, retain = torch.zeros(50, 1, 1, 1), torch.ones(50, 1, 1, 1)
    full, quarter = (
        mixup(forget, retain, alpha=1, p=1, random=np.random.default_rng(0), strength=s) for s in (1, 0.25)
    )
    torch.testing.assert_close(quarter, full / 4)


def test_public_partners_need_public_images(trained):
    with pytest.raises(InputError, match=r"iff-fcu needs public images.*unlearn.public-path"):
        do("unlearn", trained, "unlearn.retain-source=public")
