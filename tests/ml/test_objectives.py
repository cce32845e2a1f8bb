"""Masks and boxes follow their images, and the tasks' networks suit IFF-FCU."""

import numpy as np
import pytest
import torch
from torchvision.ops import masks_to_boxes

from iff_fcu_app.audit.probes import confidence, fires, image_confidence, pull, sampled_units
from iff_fcu_app.core.tasks.detection import Detection
from iff_fcu_app.ml.augment import augment, orientations
from iff_fcu_app.ml.features import features
from iff_fcu_app.ml.models import build_model, describe_model, initial_weights, objective_of
from iff_fcu_app.ml.unlearning.fgmp import Fgmp
from tests.support.helpers import tiny
from tests.support.shapes import OF_TASK


def spec_of(task, *more):
    return describe_model(tiny(*OF_TASK[task], *more), ("a", "b"))


def follow(objective, targets, moves):
    for move in moves:
        targets = objective.warp(targets, torch.tensor(move).float())
    return targets


@pytest.mark.parametrize(
    ("names", "sides"),
    [
        (["crop", "flip", "transpose"], (16, 16)),
        (["horizontal-flip"], (16, 16)),
        (["flip", "transpose"], (8, 8, 12)),
        (["horizontal-flip"], (8, 16, 8)),
    ],
)
def test_a_mask_follows_its_image_pixel_for_pixel(names, sides):
    masks = torch.randint(0, 3, (12, *sides), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    objective, moves = objective_of(spec_of("segmentation")), []
    images = augment(masks[:, None].float(), names, np.random.default_rng(0), moves)
    assert torch.equal(follow(objective, masks, moves), images[:, 0].byte()) and not torch.equal(
        images[:, 0], masks
    )
    views = list(orientations(masks.numpy()[..., None], names))
    assert len({view.tobytes() for view, _ in views}) == (2 ** (len(sides) + 1) if "flip" in names else 2)
    for view, move in views:
        assert np.array_equal(follow(objective, masks, [move]), view[..., 0])


@pytest.mark.parametrize(("names", "pixels"), [(["crop", "flip", "transpose"], 0.01), (["affine"], 1.5)])
def test_a_box_follows_its_object(names, pixels):
    images = torch.zeros(16, 1, 64, 64)
    images[:, :, 20:30, 24:44] = 1
    targets = torch.tensor(Detection("ab").encode([("b", 24 / 64, 20 / 64, 44 / 64, 30 / 64)])).repeat(
        16, 1, 1
    )
    moves = []
    images = augment(images, names, np.random.default_rng(0), moves)
    moved = follow(objective_of(spec_of("detection")), targets, moves)
    expected = masks_to_boxes(images[:, 0] > 0.3) + torch.tensor([0, 0, 1, 1])
    assert (64 * moved[:, 0, :4] - expected).abs().max() < pixels
    assert moved[:, 0, 4].eq(1).all() and moved[:, 1:, 4].eq(-1).all()


def test_the_audits_units_of_a_box_are_those_that_the_detector_is_taught():
    objective = objective_of(spec_of("detection", "data.image-size=192"))
    boxes = [("a", 0.05, 0.1, 0.2, 0.22), ("b", 0.25, 0.25, 1, 0.95)]
    targets = torch.tensor(np.array([Detection("ab").encode(each) for each in (boxes, [])]))
    outputs = torch.zeros(2, *objective.output_shape, requires_grad=True)
    objective.loss(outputs, targets).backward()
    raised = (outputs.grad[..., :2] < 0).flatten(1)
    assert (
        torch.equal(objective.truth(targets).bool(), raised) and raised[0].sum() > 8 and not raised[1].any()
    )


@pytest.mark.parametrize("task", ["segmentation", "volumes", "detection"])
def test_the_features_are_the_encoders_and_fgmp_reaches_every_kernel(task):
    spec = spec_of(task)
    model = build_model(spec, initial_weights(spec, pretrained=False, seed=0))
    pooled = features(model, torch.randn(3, *spec.shape, generator=torch.Generator().manual_seed(0)))
    pooled.square().sum().backward()
    kernels = {name: each for name, each in model.named_parameters() if each.ndim > 2}
    reached = [each.grad is not None for each in kernels.values()]
    assert pooled.shape[0] == 3 and pooled.ndim == 2 and pooled.std(0).mean() > 0
    assert reached[0] and not reached[-1] and reached == sorted(reached, reverse=True)

    trained = {name: each.detach().clone() for name, each in model.named_parameters()}
    for each in kernels.values():
        each.data += 1  # a change of the lowest frequency alone
    Fgmp("paper", 0.7, every_kernel=True).apply(model, trained)
    assert all(torch.allclose(each, trained[name], atol=1e-4) for name, each in kernels.items())


def test_an_images_confidence_weighs_the_background_like_the_rest():
    right = np.array([[0.9, 0.8, 0.7, 0.4]])
    truth = np.array([[0, 0, 0, 1]])
    logits = np.log(np.where(truth[..., None] == [0, 1], right[..., None], 1 - right[..., None]))
    mean = np.sqrt((0.9 * 0.8 * 0.7) ** (1 / 3) * 0.4)
    assert image_confidence(logits, truth) == pytest.approx([np.log(mean / (1 - mean))])
    assert image_confidence(logits[:, :1], truth[:, :1]) == confidence(logits[:, 0], truth[:, 0])
    wrong = np.array([[0, 1, 1, 1]])
    assert pull(logits, truth, wrong) == pytest.approx([np.log(0.2 / 0.8 * 0.3 / 0.7) / 2])
    assert (
        not fires(logits, truth, wrong)
        and fires(logits, truth, np.zeros_like(truth))
        and pull(logits, truth, truth) == 0
    )


def test_half_of_the_sampled_units_are_not_the_backgrounds():
    truth = np.zeros((2, 5000), np.int64)
    truth[0, :3] = 1
    units = sampled_units(truth, np.random.default_rng(0))
    assert np.take_along_axis(truth, units, 1).mean(axis=1).tolist() == [0.5, 0]
