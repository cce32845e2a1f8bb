import numpy as np
import pytest
import timm
import torch

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.ml.model_copies import ModelCopier
from iff_fcu_app.ml.models import describe_model, initial_weights
from tests.support.helpers import do, tiny


def test_a_pretrained_run_starts_from_imagenet_weights_and_unlearns_towards_them(tmp_path, imagenet):
    brief = ("train.rounds=1", "train.history=false", "recover.rounds=0", "unlearn.insist=true")
    grid = do("run", tmp_path, "model.name=resnet18.a1_in1k", "model.pretrained=true", *brief)
    (downgraded,) = [e.arrays["downgraded"] for e in grid.exchanges if e.client == "IffFcuClient"]
    assert downgraded["fc.weight"].shape == (10, 512)
    for name in imagenet.keys() - {"fc.weight", "fc.bias"}:
        np.testing.assert_array_equal(downgraded[name], imagenet[name])


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_other_kinds_of_backbone_pass_all_stages(tmp_path, name):
    do("run", tmp_path, f"model.name={name}", "data.image-size=32", "train.rounds=1")
    run = RunFolder(tmp_path)
    before, after = run.origin.model(), run.current_model()
    assert sum(not np.array_equal(before[key], after[key]) for key in before) > len(before) / 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.name=densenet-121"], "Unknown model 'densenet-121'.* densenet121"),
        (["model.name=resnet18.mine"], "Unknown weights tag.* resnet18.a1_in1k"),
        (["model.pretrained=true"], "has no pretrained weights"),
        (["model.name=densenet121", "data.image-size=8"], "does not run at data.image-size = 8"),
    ],
)
def test_a_bad_model_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        initial_weights(describe_model(tiny(*overrides), "ab"), pretrained=False, seed=0)


@pytest.mark.parametrize("name", ["resnet10t", "test_vit", "test_efficientnet"])
def test_a_copy_equals_its_model_and_shares_no_tensor(name):
    model = timm.create_model(name).eval()
    copier, images = ModelCopier(model), torch.rand(1, 3, 160, 160)
    with torch.no_grad():
        for tensor in copier.copy().state_dict().values():
            tensor.zero_()
        assert torch.equal(copier.copy()(images), model(images)) and model(images).any()
