"""The local backend. test_simulation.py shows that Ray gives the same bytes."""

import json
import subprocess
import sys

import pytest
import torch
from threadpoolctl import threadpool_info

from iff_fcu_app import api
from tests.support.helpers import LOCAL, TINY, flags, model_bytes

WATCHING = """
import os, pathlib, torch
from iff_fcu_app.extend import FedAvg, Method, TrainClient

seen = []

class Client(TrainClient):
    def loss(self, *batch):
        print("A site prints.")
        seen.append((os.getpid(), torch.get_num_threads()))
        return super().loss(*batch)

class Watching(FedAvg):
    client = Client

class Drawing(Method):
    def forget(self, weights):
        torch.manual_seed(7)
        self.fit(weights, self.sites)
        seen.append(torch.rand(1).item())
        return weights

class BrokenClient(TrainClient):
    def loss(self, *batch):
        return 1 / 0

class BrokenAtSite(FedAvg):
    client = BrokenClient

class BrokenAtServer(FedAvg):
    def aggregate(self, weights, models):
        return {}["missing"]
"""


@pytest.fixture
def watching(tmp_path, monkeypatch):
    """Writes watching.py in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "watching.py").write_text(WATCHING)
    yield
    sys.modules.pop("watching", None)


def train(*overrides):
    return api.train(out="run", overrides=[*TINY, LOCAL, *overrides], progress=False)


@pytest.mark.parametrize(("workers", "threads"), [(1, 2), (2, 1)])
def test_sites_run_in_the_callers_process_with_a_workers_threads(watching, monkeypatch, workers, threads):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    train("train.strategy=watching:Watching", f"compute.workers={workers}")
    module = sys.modules["watching"]
    assert set(module.seen) == {(module.os.getpid(), threads)}


def test_the_caller_keeps_its_threads_its_random_state_and_its_gradient_mode(origin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(3)
    try:
        pools, state = threadpool_info(), torch.get_rng_state()
        with torch.no_grad():
            train()
            assert not torch.is_grad_enabled()
        assert torch.get_num_threads() == 3 and torch.equal(torch.get_rng_state(), state)
        assert all(pool in threadpool_info() for pool in pools)
    finally:
        torch.set_num_threads(1)
    assert model_bytes(tmp_path / "run") == model_bytes(origin)


def test_a_sites_seed_does_not_reach_the_servers_draws(watching, trained):
    api.unlearn(trained, site="site-1", method="watching:Drawing", overrides=[LOCAL], progress=False)
    assert sys.modules["watching"].seen == [torch.rand(1, generator=torch.Generator().manual_seed(7)).item()]


def test_stdout_holds_the_result_alone_and_progress_reaches_stderr_and_the_log(watching, command, tmp_path):
    overrides = flags(*TINY, LOCAL, "train.strategy=watching:Watching")
    status, out, err = command("train", "--out", "run", "--json", *overrides)
    assert status == 0 and json.loads(out)["training"]["finished"] and "A site prints." in err
    (log,) = tmp_path.glob("run/logs/*")
    assert all("Training 2/2" in text and "in this process" in text for text in (err, log.read_text()))


@pytest.mark.parametrize(
    ("strategy", "words"),
    [("BrokenAtSite", "site-1 failed: ZeroDivisionError in line"), ("BrokenAtServer", "KeyError in line")],
)
def test_a_fault_is_named_and_its_traceback_is_in_the_log_alone(watching, command, tmp_path, strategy, words):
    overrides = flags(*TINY, LOCAL, f"train.strategy=watching:{strategy}")
    status, _, err = command("train", "--out", "run", *overrides)
    (log,) = tmp_path.glob("run/logs/*")
    assert status == 1 and words in err and str(log) in err
    assert "Traceback" in log.read_text() and "Traceback" not in err


def test_a_fault_at_the_server_is_the_cause_that_a_debugger_finds(watching):
    with pytest.raises(api.JobError) as caught:
        train("train.strategy=watching:BrokenAtServer")
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_site_that_waits_at_a_breakpoint_is_not_timed_out(origin, watching, tmp_path):
    train("compute.timeout=1e-6")
    assert model_bytes(tmp_path / "run") == model_bytes(origin)


def test_later_commands_keep_the_runs_backend(command):
    assert command("train", "--out", "run", *flags(*TINY, LOCAL))[0] == 0
    status, _, err = command("train-more", "run", "--to-round", "3")
    assert status == 0 and "in this process" in err


@pytest.mark.parametrize("other", ["compute.connection=ours", "compute.ray-address=head:6379"])
def test_it_is_refused_beside_other_machines(command, tmp_path, other):
    status, _, err = command("train", "--out", "run", *flags(*TINY, LOCAL, other))
    assert status == 2 and f"but {other.partition('=')[0]} names other machines" in err
    assert not (tmp_path / "run").exists()


NO_PROCESS_AND_NO_NETWORK = """
import sys
import clients, strategies
from iff_fcu_app import api

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "os.fork"):
        happened.append(event)

happened = []
sys.addaudithook(watch)
api.train(out="run", overrides=sys.argv[1:], progress=False)
summary = api.unlearn("run", site="site-1", insist=True, progress=False)
import clients, strategies
print(summary.forgotten, clients.OWNER, strategies.OWNER, "ray" in sys.modules, happened)
"""


def test_it_needs_no_ray_and_no_network_and_leaves_the_callers_own_packages_in_place(tmp_path):
    for name in ("clients", "strategies"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("OWNER = 'theirs'")
    program = [sys.executable, "-c", NO_PROCESS_AND_NO_NETWORK, *TINY, LOCAL]
    assert subprocess.check_output(program, cwd=tmp_path, text=True) == "site-1 theirs theirs False []\n"
