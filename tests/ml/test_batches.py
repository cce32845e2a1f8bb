from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app.core.config import ComputeSettings
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.ml.augment import TRANSFORMS, augment
from iff_fcu_app.ml.batches import Batcher, balanced_rows, shuffled_rows
from iff_fcu_app.ml.device import Device


@given(st.integers(1, 40), st.integers(2, 16))
def test_batches_are_full_and_each_epoch_holds_every_image_once(size, batch_size):
    batches = list(islice(shuffled_rows(size, batch_size, np.random.default_rng(0)), size))
    assert {len(batch) for batch in batches} == {batch_size}
    for epoch in np.concatenate(batches).reshape(batch_size, size):
        assert sorted(epoch) == list(range(size))


def test_evaluation_batches_are_normalised_channels_last_and_drop_nothing():
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.25, 2)
    spec = ModelSpec(architecture="", arguments={}, classes=(), image_size=4, mean=mean, std=std)
    pixels = np.random.default_rng(0).integers(0, 256, (5, 4, 4, 3), dtype=np.uint8)
    batches = list(Batcher(spec, Device.choose(ComputeSettings(device="cpu")), 2).in_order(pixels))
    assert all(batch.is_contiguous(memory_format=torch.channels_last) for batch in batches)
    np.testing.assert_allclose(torch.cat(batches).permute(0, 2, 3, 1), (pixels / 255 - mean) / std, atol=1e-6)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_augmentations_are_seeded_and_drawn_per_sample(name):
    images = torch.rand(1, 3, 9, 9, generator=torch.Generator().manual_seed(0)).repeat(64, 1, 1, 1)
    first, again = (augment(images, [name], np.random.default_rng(1)) for _ in range(2))
    assert torch.equal(first, again)
    assert first.shape == images.shape and first.min() >= 0 and first.max() <= 1
    assert 0 < sum(torch.equal(each, images[0]) for each in first) < 64


def test_flips_and_transposition_give_the_eight_symmetries_of_a_square():
    square = np.arange(4.0).reshape(2, 2)
    drawn = augment(
        torch.tensor(square).repeat(200, 3, 1, 1), ["flip", "transpose"], np.random.default_rng(0)
    )
    expected = {tuple(np.rot90(side, turns).flat) for side in (square, square.T) for turns in range(4)}
    assert {tuple(image[0].flatten().tolist()) for image in drawn} == expected


def test_blur_keeps_channels_and_images_apart():
    flat = torch.rand(8, 3, 1, 1, generator=torch.Generator().manual_seed(0)).expand(8, 3, 8, 8)
    torch.testing.assert_close(augment(flat, ["blur"], np.random.default_rng(0)), flat)


@pytest.mark.parametrize(("balance", "chances"), [(0.5, [1 / 6] * 4 + [1 / 3]), (1, [1 / 8] * 4 + [1 / 2])])
def test_balanced_draws_follow_their_hand_computed_chances(balance, chances):
    rows = next(balanced_rows(np.array([0, 0, 0, 0, 2]), balance, 50_000, np.random.default_rng(0)))
    assert np.bincount(rows) / len(rows) == pytest.approx(chances, abs=0.01)


def test_a_crop_is_a_window_of_the_padded_image_and_a_horizontal_flip_never_turns_it_over():
    images = torch.rand(200, 3, 16, 16, generator=torch.manual_seed(0))
    padded = np.pad(images.numpy(), ((0, 0), (0, 0), (2, 2), (2, 2)))
    places = [
        [(y, x) for y in range(5) for x in range(5) if np.array_equal(whole[:, y : y + 16, x : x + 16], crop)]
        for whole, crop in zip(
            padded, augment(images, ["crop"], np.random.default_rng(0)).numpy(), strict=True
        )
    ]
    assert {len(each) for each in places} == {1} and len({each[0] for each in places}) == 25
    flipped = augment(images, ["horizontal-flip"], np.random.default_rng(0))
    same, mirrored = ((flipped == each).flatten(1).all(1) for each in (images, images.flip(3)))
    assert (same ^ mirrored).all() and 70 < mirrored.sum() < 130
