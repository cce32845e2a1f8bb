import numpy as np
import pytest
import torch

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.ml.batches import Batcher
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.embedder import Embedder
from iff_fcu_app.ml.models import build_model, describe_model, initial_weights
from tests.support.helpers import tiny

CPU = Device(torch.device("cpu"), bf16=False)
OWN = """
from torch import nn

def build(num_classes):
    # Without running statistics, BatchNorm mixes the images of a batch even in eval mode.
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, track_running_stats=False), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes)
    return nn.Sequential(*layers, *head).requires_grad_(False)

def headless(num_classes):
    return build(num_classes)[:-1]

class Restless(nn.Module):
    def forward(self, images):
        return nn.functional.dropout(images, 0.5, training=True)

def restless(num_classes):
    return nn.Sequential(Restless(), build(num_classes))
"""


@pytest.fixture
def frozen(tmp_path):
    (tmp_path / "own_backbones.py").write_text(OWN)

    def make(*overrides):
        spec = describe_model(tiny("model.freeze=true", f"model.path={tmp_path}", *overrides), "abc")
        return spec, build_model(spec, initial_weights(spec, pretrained=False, seed=0)).eval()

    return make


@pytest.mark.parametrize(
    "backbone",
    [
        ("model.layers=[layer1]",),
        ("model.name=test_vit", "data.image-size=32", "model.layers=[blocks.0]"),
        ("model.name=own_backbones:build", "model.layers=[0]"),
    ],
)
def test_an_images_features_depend_on_neither_its_batch_nor_the_threads(frozen, backbone):
    spec, model = frozen(*backbone)
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (40, spec.image_size, spec.image_size, 3), np.uint8)
    alone = Embedder(spec, model, CPU, threads=1)
    expected = np.concatenate([alone(image[None]) for image in images])
    with torch.no_grad():
        plain = torch.cat([model.embed(image) for image in Batcher(spec, CPU, 1).in_order(images)])
    np.testing.assert_allclose(expected, plain, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(expected, axis=1), 1, rtol=1e-5)
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            rows = random.permutation(40)[: 44 - 5 * threads]
            assert np.array_equal(Embedder(spec, model, CPU, threads)(images[rows]), expected[rows])
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)


def test_a_layer_gives_one_feature_for_each_channel_whatever_its_layout(frozen):
    _, swin = frozen(
        "model.name=swin_tiny_patch4_window7_224", "data.image-size=32", "model.layers=[layers.0]"
    )
    assert len(swin.probe) == 96 + 768


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.layers=[layer9]"], "Unknown layer 'layer9'.*layer1"),
        (["model.name=own_backbones:headless"], r"returns \(2, 8\) for two images"),
        (["model.name=own_backbones:restless"], "must draw nothing at random"),
        (["model.name=resnet50", "model.random-features=8000"], "over the limit of 10,000"),
    ],
)
def test_a_backbone_that_cannot_serve_is_refused(frozen, overrides, message):
    with pytest.raises(InputError, match=message):
        frozen(*overrides)
