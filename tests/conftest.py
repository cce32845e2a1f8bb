import os
import shutil

import pytest
import timm
import torch
from hypothesis import settings

from iff_fcu_app.data.cache import CACHE_VARIABLE
from tests.helpers import do, write_isic

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # as the Ray workers of the tests, whose bytes are compared with ours


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ[CACHE_VARIABLE] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def origin(tmp_path_factory, private_cache):
    """A tiny trained run, to read."""
    folder = tmp_path_factory.mktemp("origin")
    do("train", folder)
    return folder


@pytest.fixture
def trained(origin, tmp_path):
    """A copy of it, to change."""
    return shutil.copytree(origin, tmp_path / "run")


@pytest.fixture
def isic(tmp_path):
    return write_isic(tmp_path / "isic")


@pytest.fixture(scope="session")
def imagenet():
    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    except OSError:
        pytest.skip("needs resnet18.a1_in1k from the Hugging Face Hub")
