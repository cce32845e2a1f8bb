import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app.ml.unlearning.contrastive import cosines, fusion_loss, mixup


def by_definition(z, z_trained, z_downgraded, tau):
    """The paper's form, -log(e^down / (e^down + e^trained)), one sample at a time."""
    total = 0.0
    for a, trained, down in zip(z, z_trained, z_downgraded, strict=True):
        near, far = (math.exp(a @ b / math.sqrt((a @ a) * (b @ b)) / tau) for b in (down, trained))
        total -= math.log(near / (near + far))
    return total / len(z)


@given(st.integers(1, 7), st.integers(2, 9), st.floats(0.05, 5), st.integers(0, 99))
def test_loss_equals_the_float64_definition(count, width, tau, seed):
    arrays = np.random.default_rng(seed).normal(size=(3, count, width))
    for dtype, tolerance in ((torch.float64, 1e-8), (torch.float32, 1e-4)):
        loss = fusion_loss(*cosines(*torch.tensor(arrays, dtype=dtype)), tau)
        assert loss.item() == pytest.approx(by_definition(*arrays, tau), abs=tolerance)


def test_gradient_equals_finite_differences_of_the_definition():
    z, *anchors = np.random.default_rng(0).normal(size=(3, 3, 4))
    tensor = torch.tensor(z, requires_grad=True)
    fusion_loss(*cosines(tensor, *map(torch.tensor, anchors)), 0.5).backward()
    steps = 1e-6 * np.eye(z.size).reshape(-1, *z.shape)
    slopes = [
        (by_definition(z + h, *anchors, 0.5) - by_definition(z - h, *anchors, 0.5)) / 2e-6 for h in steps
    ]
    np.testing.assert_allclose(tensor.grad.flatten(), slopes, atol=1e-7)


def test_hand_computed_loss_from_bf16_features():
    x, y = torch.eye(2, dtype=torch.bfloat16).split(1)
    assert fusion_loss(*cosines(x, x, y), 0.5).item() == pytest.approx(math.log(1 + math.e**2), abs=1e-6)
    assert fusion_loss(*cosines(y, x, y), 0.5).item() == pytest.approx(math.log(1 + math.e**-2), abs=1e-6)


def lambdas(alpha, p):
    """Mixing ones with zeros shows each sample's lambda."""
    ones = torch.ones(20_000, 1, 1, 2, dtype=torch.float64)
    mixed = mixup(ones, 0 * ones, alpha=alpha, p=p, random=np.random.default_rng(0))
    assert torch.equal(mixed[..., 0], mixed[..., 1])
    return mixed[:, 0, 0, 0].numpy()


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_p_is_the_share_of_mixed_samples(p):
    assert np.mean(lambdas(2, p) != 1) == pytest.approx(p, abs=0.01 if 0 < p < 1 else 0)


@pytest.mark.parametrize("alpha", [0.2, 2])
def test_lambda_has_the_moments_of_its_beta_distribution(alpha):
    drawn = lambdas(alpha, 1)
    assert drawn.mean() == pytest.approx(0.5, abs=0.01)
    assert drawn.var() == pytest.approx(1 / (8 * alpha + 4), rel=0.03)
