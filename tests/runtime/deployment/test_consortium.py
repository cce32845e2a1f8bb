"""A kit's server and three sites, each on a host of its own, with real nginx, TLS and node authentication."""

import json
import signal
import sys

import pytest
import tomli_w

from iff_fcu_app import api
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.runtime.deployment import keys
from tests.support.consortium import SITES, running
from tests.support.helpers import ROOT, flags, here, model_bytes, snapshot
from tests.support.hosts import need_hosts, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_width")]
TRAIN = ("iff-fcu", "train", "study.toml", "--connection", "consortium", "--out")


@pytest.fixture(scope="module")
def consortium(tmp_path_factory, full_width):
    need_hosts("nginx")
    with running(tmp_path_factory.mktemp("consortium")) as consortium:
        yield consortium


@pytest.fixture(scope="module")
def simulated(consortium, tmp_path_factory):
    run = tmp_path_factory.mktemp("simulated")
    here(api.train, consortium.study, out=run)
    here(api.unlearn, run, site="Graz", insist=True)  # a model of noise images can collapse by chance
    return run, here(api.audit, run, retrains=1)[0]


def test_three_sites_train_unlearn_and_audit_as_the_simulation_does(consortium, simulated):
    server, (twin, expected) = consortium.server, simulated
    buffers = sorted((server.home / "kit" / "state").glob("nginx-*"))
    untouched = [folder.stat().st_mtime_ns for folder in buffers]

    server.run(*TRAIN, "run")
    assert model_bytes(run := server.home / "run") == model_bytes(twin / "origin")
    server.run("iff-fcu", "unlearn", "run", "--site", "Graz", "--insist")
    assert model_bytes(run) == model_bytes(twin) != model_bytes(twin / "origin")
    summary = json.loads(server.run("iff-fcu", "audit", "run", "--retrains", "1", "--json").out)
    assert summary["audit"]["site_answered"] and len(summary["audit"]["checks"]) > 5
    assert "noise" in [check["name"] for check in summary["audit"]["checks"]]
    assert summary["audit"]["checks"] == expected.audit.model_dump(mode="json")["checks"]
    assert "Graz" in (run / "report.html").read_text()

    # nginx unlinks a buffer's file at once, but its folder's time would tell.
    assert len(buffers) == 5 and [folder.stat().st_mtime_ns for folder in buffers] == untouched
    assert RunFolder(run).latest().checkpoint.result().details["pool_size"] == 40
    assert "Sharing 2" in consortium.nodes["Zürich"].err and "Sharing" not in consortium.nodes["Graz"].err
    stored = b"".join(snapshot(server.home).values())
    assert b"scan_" not in stored
    for site in SITES:
        (cache,) = consortium.sites[site].home.glob("kit/state/cache/*/images.u8")
        pixels, size = cache.read_bytes(), 3 * 32 * 32
        assert not any(pixels[at + 1500 : at + 1564] in stored for at in range(0, len(pixels), 4 * size))


def test_three_sites_solve_a_head_as_the_simulation_does(consortium, tmp_path):
    frozen = ("model.freeze=true", "model.random-features=500", "train.strategy=ridge")
    here(api.train, consortium.study, out=tmp_path, overrides=frozen)
    server = consortium.server
    server.run(*TRAIN, "frozen", *flags(*frozen))
    assert model_bytes(server.home / "frozen") == model_bytes(tmp_path)
    assert api.verify(server.home / "frozen").identical


def test_a_supernode_that_is_killed_mid_round_comes_back_and_the_model_is_the_same(consortium, simulated):
    server, node = consortium.server, consortium.nodes["Zürich"]
    (supernode,) = consortium.sites["Zürich"].processes("supernode.py")
    earlier, job = len(node.err), server.start(*TRAIN, "interrupted")

    def is_in_round_two():
        assert job.process.poll() is None, job.err
        return node.err[earlier:].count("Receiving: train message") == 2

    wait_until(is_in_round_two)
    supernode.kill()
    assert "Zürich failed: Its node w" in job.finish().err  # went offline, or was restarted
    assert model_bytes(server.home / "interrupted") == model_bytes(simulated[0] / "origin")


REQUESTS = """
import http.client, ssl, sys
def status(method, path):
    trust = ssl.create_default_context(cafile="kit/ca.crt")
    link = http.client.HTTPSConnection(sys.argv[1], 8443, context=trust)
    link.request(method, path, b"", {"Content-Type": "application/protobuf"})
    return link.getresponse().status
print(*(status(*request.split()) for request in sys.argv[2:]))
http.client.HTTPConnection(sys.argv[1], 8000).connect()
"""


def test_a_site_reaches_the_fleets_routes_alone_and_cannot_submit_a_run(consortium):
    address, graz = consortium.server.address, consortium.sites["Graz"]
    closed = [
        "POST /v1/control/start-run",
        "POST /v1/control/register-node",
        "POST /v1/runtime/acquire-task",
        "POST /v1/fleet/../control/start-run",
        "POST /v1/fleet/%2e%2e/control/start-run",
        "GET /v1/fleet/pull-messages",
        "GET /docs",
    ]
    probe = graz.run(sys.executable, "-c", REQUESTS, address, *closed, "POST /v1/fleet/get-fab", status=1)
    assert probe.out.split() == [*["403"] * len(closed), "401"]  # the last is the SuperLink's own answer
    assert "ConnectionRefusedError" in probe.err

    (graz.home / ".flwr").mkdir()
    link = {"address": f"{address}:8443", "root-certificates": str(graz.home / "kit" / "ca.crt")}
    (graz.home / ".flwr" / "config.toml").write_text(tomli_w.dumps({"superlink": {"theirs": link}}))
    submitted = graz.run("flwr", "run", ROOT, "theirs", status=1)
    assert "403" in submitted.out + submitted.err


def test_a_node_with_an_unregistered_key_is_refused(consortium):
    graz = consortium.sites["Graz"]
    (graz.home / "stranger.key").write_bytes(keys.site_keys()[0])
    link = (f"--superlink={consortium.server.address}:8443", "--root-certificates=kit/ca.crt")
    refused = graz.run("flower-supernode", *link, "--auth-supernode-private-key=stranger.key", status=1)
    assert "activat" in refused.err and "SuperNode ID" not in refused.err


def test_a_command_that_is_killed_ends_its_run_and_resumes(consortium, simulated):
    server = consortium.server
    job, run = server.start(*TRAIN, "killed"), RunFolder(server.home / "killed")
    job.wait_for("Training 1/2")
    assert "Another job" in server.run(*TRAIN, "killed", status=2).err
    job.send(signal.SIGKILL)
    wait_until(lambda: not run.busy() and not server.processes("flwr-serverapp"), 30)
    server.run(*TRAIN, "killed")
    assert model_bytes(run.path) == model_bytes(simulated[0] / "origin")


def test_a_site_that_hangs_is_named_and_is_free_for_the_next_job(consortium):
    code = (
        "import os, time\nfrom iff_fcu_app.extend import FedAvg, TrainClient\n"
        "class Sleeper(TrainClient):\n    def fit(self, *arguments):\n"
        "        time.sleep(3600 * os.path.exists(os.path.expanduser('~/hang')))\n"
        "        return super().fit(*arguments)\n"
        "class Slow(FedAvg):\n    client = Sleeper\n"
    )
    server, graz = consortium.server, consortium.sites["Graz"]
    (server.home / "slow.py").write_text(code)
    command = (*TRAIN, "hung", *flags("train.strategy=slow.py:Slow", "compute.timeout=20"))
    assert "Graz: It lacks the module 'slow'" in server.run(*command, status=2).err
    for host in consortium.sites.values():
        (host.home / "kit" / "slow.py").write_text(code)

    (graz.home / "hang").touch()
    failed = server.run(*command, status=1).err
    assert failed.count("No reply from Graz within compute.timeout = 20 seconds") == 2
    (graz.home / "hang").unlink()
    server.run(*command)


def test_the_sites_find_a_restarted_server_and_a_quorum_does_without_one(consortium):
    server, graz = consortium.server, consortium.sites["Graz"]
    job = server.start(*TRAIN, "quorum", *flags("train.rounds=4"))
    job.wait_for("Training 1/4")
    consortium.service.send(signal.SIGKILL)
    assert "Traceback" not in job.finish(1).err
    wait_until(lambda: not server.processes("nginx") and not server.processes("bin/fl"), 60)

    consortium.nodes["Graz"].send(signal.SIGKILL)
    wait_until(lambda: not graz.processes("python"), 60)
    consortium.service = server.start("kit/start.sh")
    consortium.service.wait_for("The server is up")
    done = server.run(*TRAIN, "quorum", *flags("train.rounds=4", "compute.quorum=2"))
    assert "A quorum trained without Graz in rounds" in done.out
    server.run("iff-fcu", "unlearn", "quorum", "--site", "Graz", "--method", "auto", "--insist")
    assert api.status(server.home / "quorum").requests[0].method == "ledger"
