from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks import baseline
from iff_fcu_app.ml.unlearning import fgmp
from iff_fcu_app.ml.unlearning.fgmp import preserve_memory, preserve_memory_as_released

SHAPES = [(4, 2, 3, 3), (5, 3, 3, 3), (4, 3, 3, 3), (3, 4, 1, 1), (6, 1, 5, 2), (1, 1, 1, 1), (60, 60, 3, 3)]


def applied(rule, weight, trained, ratio):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False))
    model[0].weight.data = weight.clone()
    rule(model, {"0.weight": trained}, ratio)
    return model[0].weight.data


fuse, fuse_as_released = partial(applied, preserve_memory), partial(applied, preserve_memory_as_released)


def pair(shape, seed=0):
    return np.random.default_rng(seed).normal(size=(2, *shape))


def by_definition(weight, trained, percent, combine):
    """Element by element into the matrix, two dense DFTs in float64, and back."""
    out, into, height, width = weight.shape
    o, i, h, w = np.indices(weight.shape)
    place, size = (i * height + h, w * out + o), (into * height, width * out)
    dfts, lows = [], []
    for n in size:
        k = np.arange(n) - n // 2  # centred
        dfts.append(np.exp(-2j * np.pi * np.outer(k, np.arange(n)) / n))
        lows.append((200 * np.abs(k) <= percent * n) & (percent > 0))
    spectra = []
    for array in (weight, trained):
        matrix = np.zeros(size)
        matrix[place] = array
        spectra.append(dfts[0] @ matrix @ dfts[1].T)
    fused = dfts[0].conj().T @ combine(np.outer(*lows), *spectra) @ dfts[1].conj() / np.prod(size)
    return fused.real[place]


def paper(low, unlearned, trained):
    return low * trained + (1 - low) * unlearned


def released(low, unlearned, trained):
    return np.where(low, abs(unlearned), abs(trained)) * np.exp(1j * np.angle(trained))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("percent", [0, 30, 50, 70, 100])
@pytest.mark.parametrize(("rule", "definition"), [(fuse, paper), (fuse_as_released, released)])
def test_fusion_equals_the_float64_definition(shape, percent, rule, definition):
    weight, trained = pair(shape)
    expected = by_definition(weight, trained, percent, definition)
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 2e-4)):
        tensors = [
            torch.tensor(a, dtype=dtype).to(memory_format=torch.channels_last) for a in (weight, trained)
        ]
        np.testing.assert_allclose(rule(*tensors, percent / 100), expected, atol=tolerance)


@pytest.mark.parametrize("shape", SHAPES)
def test_ratio_0_keeps_the_unlearned_weights_and_1_restores_the_trained(shape):
    weight, trained = torch.tensor(pair(shape))
    torch.testing.assert_close(fuse(weight, trained, 0.0), weight)
    assert torch.equal(fuse(weight, trained, 1.0), trained)


def test_a_constant_shift_is_undone_and_an_alternating_one_is_kept():
    trained = torch.zeros(4, 4, 1, 1)
    alternating = torch.tensor([1.0, -1, 1, -1]).view(4, 1, 1, 1).expand(4, 4, 1, 1)
    torch.testing.assert_close(fuse(alternating + 3, trained, 0.5), alternating)


@given(st.tuples(*[st.integers(1, 6)] * 4), st.floats(0, 1))
def test_fusion_is_a_projection(shape, ratio):
    weight, trained = torch.tensor(pair(shape))
    once = fuse(weight, trained, ratio)
    torch.testing.assert_close(fuse(once, trained, ratio), once)
    assert (once - trained).norm() <= (weight - trained).norm() + 1e-9


def test_kernels_of_one_shape_are_each_fused_alone_however_they_are_batched(monkeypatch):
    monkeypatch.setattr(fgmp, "MOST_AT_ONCE", 2 * 4 * 4 * 9)
    torch.manual_seed(0)
    model, trained = (nn.Sequential(*(nn.Conv2d(4, 4, size) for size in (3, 1, 3, 3, 1))) for _ in range(2))
    pairs = [
        (a.weight.numpy(force=True), b.weight.numpy(force=True)) for a, b in zip(model, trained, strict=True)
    ]
    expected = [by_definition(*each, 50, paper) for each in pairs]
    of_baseline = baseline.fgmp(model, trained, 0.5)
    preserve_memory(model, trained.state_dict(), 0.5)
    for fused in (model, of_baseline):
        for layer, weight in zip(fused, expected, strict=True):
            np.testing.assert_allclose(layer.weight.data, weight, atol=1e-6)


@pytest.mark.parametrize(
    ("rule", "ratio", "restored"),
    [
        (preserve_memory, 1.0, {"0.weight"}),
        (preserve_memory_as_released, 1.0, {"0.bias", "1.weight", "1.bias", "2.bias"}),
        (
            preserve_memory_as_released,
            0.0,
            {"0.weight", "0.bias", "1.weight", "1.bias", "2.weight", "2.bias"},
        ),
    ],
)
def test_which_parameters_each_rule_restores(rule, ratio, restored):
    torch.manual_seed(0)
    model, trained = (nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 3)) for _ in range(2))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    rule(model, original := trained.state_dict(), ratio)
    assert {n for n, p in model.named_parameters() if torch.allclose(p, original[n], atol=1e-6)} == restored


@pytest.mark.parametrize("layer", [nn.Linear(6, 5), nn.Conv1d(3, 4, 5), nn.Conv3d(2, 4, 3)], ids=str)
def test_other_kernels_are_fused_as_a_conv2d_of_the_same_matrix_if_asked_for(layer):
    weight, trained = pair(layer.weight.shape)
    model = nn.Sequential(layer).double()
    layer.weight.data = torch.tensor(weight)
    preserve_memory(model, {"0.weight": torch.tensor(trained)}, 0.5)
    np.testing.assert_equal(layer.weight.data.numpy(), weight)

    preserve_memory(model, {"0.weight": torch.tensor(trained)}, 0.5, every_kernel=True)
    as_conv2d = (len(weight), -1, 1, 1 if weight.ndim == 2 else weight.shape[-1])
    expected = by_definition(weight.reshape(as_conv2d), trained.reshape(as_conv2d), 50, paper)
    np.testing.assert_allclose(layer.weight.data, expected.reshape(weight.shape), atol=1e-9)
