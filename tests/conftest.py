import gc
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

from clients.site import SiteClient
from iff_fcu_app import cli
from iff_fcu_app.core.store.signing import KEY_VARIABLE
from iff_fcu_app.data.cache import CACHE_VARIABLE
from iff_fcu_app.ml.tasks.objective import SMALL_RESNET_SHAPE
from iff_fcu_app.runtime import flower_job
from tests.support.helpers import EQUIPPED, do, pretrained_weights, write_clinic, write_isic
from tests.support.study import Study

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# As in the jobs on Ray and on the local backend, whose bytes are compared with ours.
torch.set_num_threads(1)
threadpool_limits(1)
os.environ["LOKY_MAX_CPU_COUNT"] = "2"  # so that every backend has one thread for each site, on any machine


# Most tests send a few images through many models, so their time goes by the model's size.
FULL_WIDTH, NARROW = dict(SMALL_RESNET_SHAPE), {"channels": [16, 16, 24, 32]}
SMALL_RESNET_SHAPE.update(NARROW)


@pytest.fixture(scope="module")
def full_width():
    """For the tests of what the default model learns, and those that compare with another process."""
    with mock.patch.dict(SMALL_RESNET_SHAPE, FULL_WIDTH):
        yield


def pytest_collection_finish():
    """The imports have made a million objects that stay, and the collector would visit them in every job."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ[CACHE_VARIABLE] = str(tmp_path_factory.mktemp("cache"))
    os.environ[KEY_VARIABLE] = str(tmp_path_factory.mktemp("key") / "signing.key")
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def origin(tmp_path_factory, private_cache):
    """A tiny trained run, to read."""
    folder = tmp_path_factory.mktemp("origin")
    with mock.patch.dict(SMALL_RESNET_SHAPE, NARROW):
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
    with mock.patch.dict(SMALL_RESNET_SHAPE, NARROW):
        return folder, do("train", folder, *EQUIPPED).exchanges


@pytest.fixture
def equipped(training, tmp_path):
    """A copy of that run, to change."""
    return shutil.copytree(training[0], tmp_path / "run")


@pytest.fixture(scope="module")
def brief_audit():
    """For the tests of methods. An audit takes half of a request's time, so this one has only the scores."""
    with (
        mock.patch("iff_fcu_app.jobs.auditing.has_batch_norm", return_value=False),
        mock.patch("iff_fcu_app.jobs.auditing.Auditor._answers", return_value={}),
        mock.patch("iff_fcu_app.jobs.utility_error.ask_sites", return_value={}),
        mock.patch("iff_fcu_app.report.page._draw_plots", return_value={}),
    ):
        yield


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Writes mine.py in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield (tmp_path / "mine.py").write_text
    sys.modules.pop("mine", None)


@pytest.fixture
def isic(tmp_path):
    return write_isic(tmp_path / "isic")


@pytest.fixture(scope="session")
def imagenet():
    return pretrained_weights("resnet18.a1_in1k")


@pytest.fixture
def clinic(tmp_path):
    return write_clinic(tmp_path / "clinic")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs iff-fcu, as far as it goes without Ray. Returns the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flower_job, "Workspace", lambda: pytest.fail("Flower was about to start"))
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["iff-fcu", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def seen(monkeypatch):
    """Every image that any site has trained on or estimated BatchNorm from, but for the unlearning itself."""
    images, as_trained = set(), SiteClient.as_trained

    def spy(client, rows):
        if not client.site.host:
            images.update(image.tobytes() for image in client.site.train.images[rows])
        return as_trained(client, rows)

    monkeypatch.setattr(SiteClient, "as_trained", spy)
    return images


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setenv("IFF_FCU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("iff_fcu_app.jobs.dispatch.refresh_report", lambda *_: None)
    monkeypatch.setattr("iff_fcu_app.api.refresh_report", lambda *_: None)
    return Study(tmp_path)
