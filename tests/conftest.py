import os
import shutil
import sys

import pytest
import timm
import torch
from hypothesis import settings

from iff_fcu_app import cli, launcher
from iff_fcu_app.data.cache import CACHE_VARIABLE
from tests.helpers import EQUIPPED, do, write_clinic, write_isic

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # as the Ray workers of the tests, whose bytes are compared with ours


def pytest_collection_modifyitems(items):
    """The Flower tests take half of the time, so they start first, and the others run beside them."""
    items.sort(key=lambda item: not item.get_closest_marker("flower"))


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


@pytest.fixture(scope="session")
def training(tmp_path_factory, private_cache):
    """A tiny run that every method but FFMU can start from, and the exchanges that trained it."""
    folder = tmp_path_factory.mktemp("equipped")
    return folder, do("train", folder, *EQUIPPED).exchanges


@pytest.fixture
def equipped(training, tmp_path):
    """A copy of that run, to change."""
    return shutil.copytree(training[0], tmp_path / "run")


@pytest.fixture
def isic(tmp_path):
    return write_isic(tmp_path / "isic")


@pytest.fixture(scope="session")
def imagenet():
    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    except OSError:
        pytest.skip("needs resnet18.a1_in1k from the Hugging Face Hub")


@pytest.fixture
def clinic(tmp_path):
    return write_clinic(tmp_path / "clinic")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs iff-fcu, as far as it goes without Flower. Returns the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launcher, "Workspace", lambda: pytest.fail("Flower was about to start"))
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["iff-fcu", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    return call
