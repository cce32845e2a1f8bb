"""The commands through Flower's simulation and Ray."""

import contextlib
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import load_file

from iff_fcu_app import api
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support import plain
from tests.support.helpers import (
    CLINICS,
    ISIC,
    LOCAL,
    ROOT,
    TINY,
    commands_in,
    do,
    flags,
    here,
    manual_code,
    model_bytes,
    needs_isic,
    open_sites,
    pretrained_weights,
    snapshot,
    tiny,
)
from tests.support.hosts import Host, Network, need_hosts, wait_until

pytestmark = pytest.mark.usefixtures("full_width")
SCRIPTS = Path(sysconfig.get_path("scripts"))
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    """Each worker takes seconds to import PyTorch. The test that compares the backends has two."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


class Command:
    """A running command, with every process that was ever seen below it."""

    def __init__(self, folder, *arguments, program=(SCRIPTS / "iff-fcu",), env=None):
        self.out, self.err, self.seen = folder / "stdout", folder / "stderr", set()
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = psutil.Popen(
                [*program, *arguments],
                cwd=folder,
                stdout=out,
                stderr=err,
                env=env,
                start_new_session=True,
                # A shell's background job, as the tests may be, ignores Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def watch(self, until=lambda: False):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and not until():
            with contextlib.suppress(psutil.Error):
                self.seen.update(self.process.children(recursive=True))
            if time.monotonic() > deadline:
                self.process.kill()
                pytest.fail(f"The command hangs:\n{self.err.read_text()}")
            time.sleep(0.2)

    def finish(self, status=0):
        self.watch()
        assert self.process.returncode == status, self.err.read_text()
        assert "Traceback" not in self.err.read_text()
        assert len(self.seen) > 3 and not self.survivors()
        return self.out.read_text()

    def survivors(self):
        alive = []
        for process in self.seen:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


def models_in(run):
    return {
        name: content
        for name, content in snapshot(run).items()
        if name.endswith(("model.safetensors", "initial.safetensors"))
    }


def install_wheel(folder):
    """A venv with the wheel, which sees our dependencies but not the checkout."""
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(build, check=True)
    venv.create(folder / "venv")
    (packages,) = folder.glob("venv/lib/*/site-packages")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", packages]
    subprocess.run([*install, *folder.glob("*.whl")], check=True)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return [folder / "venv/bin/python", packages / "bin/iff-fcu"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return install_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.mark.slow
def test_the_worked_example_runs_from_an_installed_wheel(program, tmp_path, command):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env = os.environ | {"PATH": f"{SCRIPTS}:{os.environ['PATH']}"}
    train, site, of_class, samples, *others = commands_in(ROOT / "docs" / "experiments.md")
    small = (
        "data.max-images=240",
        "data.image-size=8",
        "sites.count=3",
        "train.rounds=2",
        "train.local-epochs=1",
    )
    small += ("marker.sites=[]", "canary.noise=0", "unlearn.steps=3", "options.salun.steps=2", LOCAL)
    assert command(*train, *flags(*small))[0] == 0
    twin = shutil.copytree(run := tmp_path / "runs" / "paper", tmp_path / "twin")

    methods = ["--method=iff-fcu", "--method=examples/salun.py:SalUn"]
    Command(tmp_path, *of_class, *methods, *flags("compute.backend=ray"), program=program, env=env).finish()
    for words in (site, samples):
        subprocess.run([*program, *words, *methods], cwd=tmp_path, env=env, check=True)
    for name in ("site", "class", "samples"):
        rows = json.loads((run / "tables" / f"{name}.json").read_text())["rows"]
        assert [(row["model"], row["runs"]) for row in rows] == [
            (model, 3) for model in ("origin", "retrain", "iff-fcu", "salun:SalUn")
        ]
        assert re.search(
            r"salun:SalUn & [\d.]+ \$\\pm\$[\d.]+ & ", (run / "tables" / f"{name}.tex").read_text()
        )

    # Ray has made the model that this process makes.
    assert command("compare", twin, "--class=3", "--seed=0", methods[1])[0] == 0
    (trial,) = twin.glob("origin/trials/salun-*")
    assert model_bytes(trial) in map(model_bytes, run.glob("origin/trials/salun-*"))
    for words in others:
        assert command(*words)[0] == 0, words


def test_an_installed_wheel_runs_beside_other_clients_and_equals_the_local_backend(program, tmp_path):
    for name in ("clients", "strategies"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('not ours')")
    env = os.environ | {"PATH": f"{SCRIPTS}:{os.environ['PATH']}", "PYTHONPATH": str(tmp_path)}
    env["LOKY_MAX_CPU_COUNT"] = "2"
    overrides = flags(*TINY, "audit.retrains=1")
    command = Command(tmp_path, "run", "--json", *overrides, program=program, env=env)
    rows = json.loads(command.finish())["rows"]
    assert [row["model"] for row in rows] == ["origin", "retrain", "iff-fcu"]

    run = tmp_path / "runs" / "digits"
    plain.assert_same_model(run / "origin", plain.fedavg(run, tiny(), open_sites(tiny())))
    api.run(out=tmp_path / "local", overrides=[*TINY, "audit.retrains=1", LOCAL], progress=False)
    assert models_in(run) == models_in(tmp_path / "local") and len(models_in(run)) == 7
    (log,) = (file.read_text() for file in run.glob("logs/*"))
    assert "compute on cpu, fp32" in log and "DEPRECATED" not in log
    assert "Ray instance" in log and "Ray instance" not in command.err.read_text()


@pytest.mark.slow
def test_a_request_for_a_part_on_one_core_uses_only_loopback(trained, origin, tmp_path):
    if not shutil.which("strace") or subprocess.run(shlex.join([*ISOLATED, "true"]), shell=True).returncode:
        pytest.skip("needs strace, and a network namespace to keep a stray connection in")
    trace = tmp_path / "trace"
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto,sendmsg,sendmmsg",
        "-o",
        trace,
    ]
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    command = Command(
        tmp_path,
        *("unlearn", trained, "--site", "site-2", "--class", "3", "--set", "compute.device=cpu"),
        program=[*ISOLATED, *strace, *one_core, SCRIPTS / "iff-fcu"],
        env=os.environ | {"http_proxy": "http://192.0.2.1:3128", "RAY_ADDRESS": "192.0.2.1:6379"},
    )
    assert "Error^f is on site-2 (part 1)" in command.finish()
    assert "Ray workers: 1." in command.err.read_text()
    lines = trace.read_text().splitlines()
    found = [(m[1], line) for line in lines if (m := re.search(r'(?:inet_addr\(|AF_INET6, )"(.+?)"', line))]
    assert len(found) > 10
    assert [line for address, line in found if address not in ("127.0.0.1", "::ffff:127.0.0.1", "::1")] == []

    twin = shutil.copytree(origin, tmp_path / "twin")
    do("unlearn", twin, "unlearn.site=site-2", "unlearn.classes=[3]")
    assert model_bytes(trained) == model_bytes(twin)


@pytest.mark.slow
def test_training_that_is_killed_and_interrupted_leaves_nothing_behind_and_resumes(tmp_path):
    overrides = ("train.rounds=20",)
    arguments = ("train", "--out", "run", *flags(*TINY, *overrides))

    def rounds():
        return getattr(RunFolder(tmp_path / "run").origin.progress(), "rounds", 0)

    killed = Command(tmp_path, *arguments)
    killed.watch(until=lambda: rounds() >= 2)
    scratch = Path(killed.process.children()[0].cwd()).parent
    os.killpg(killed.process.pid, signal.SIGKILL)
    wait_until(lambda: not killed.survivors() and not scratch.exists(), 30)

    before, interrupted = rounds(), Command(tmp_path, *arguments)
    interrupted.watch(until=lambda: rounds() >= before + 2)
    os.killpg(interrupted.process.pid, signal.SIGINT)
    interrupted.finish(130)
    assert f"resumes after round {before} of 20" in interrupted.err.read_text()

    for job_folder in ("run", "whole"):
        do("train", tmp_path / job_folder, *overrides)
    assert model_bytes(tmp_path / "run") == model_bytes(tmp_path / "whole")


@pytest.mark.slow
def test_kills_at_ten_seeded_moments_each_resume_to_the_same_bytes(tmp_path):
    overrides = (*TINY, "train.rounds=8", "recover.rounds=4", "unlearn.steps=30", LOCAL)
    jobs = {
        "train": lambda run: api.train(out=run, overrides=overrides, progress=False),
        "unlearn": lambda run: api.unlearn(run, site="site-1", overrides=[LOCAL], progress=False),
    }
    random, start, models = np.random.default_rng(7), tmp_path / "start", {None}

    def begun(job, run):
        """The job in a fork of this process, which spares it the imports."""
        shutil.rmtree(run, ignore_errors=True)
        if start.exists():
            shutil.copytree(start, run)
        process = multiprocessing.get_context("fork").Process(target=jobs[job], args=(run,))
        process.start()
        return process, time.monotonic()

    def kill(job, run, share, seconds):
        """Kill the job after `share` of its time. If it ends sooner, as the load has fallen, try again."""
        for _ in range(4):
            process, began = begun(job, run)
            process.join(share * seconds)
            process.kill()
            process.join()
            if process.exitcode == -signal.SIGKILL:
                return
            seconds = time.monotonic() - began
        pytest.fail("The job always ended before its kill.")

    def current(run):
        return model_bytes(run) if (run / "model.safetensors").exists() else None

    def assert_resumes(job, run):
        assert current(run) in models
        jobs[job](run)
        assert current(run) == current(tmp_path / job) and sums_of(run) == sums_of(tmp_path / job)

    for job in jobs:
        whole, began = begun(job, tmp_path / job)
        whole.join()
        seconds = time.monotonic() - began
        models.add(current(tmp_path / job))
        for number, share in enumerate(random.uniform(0.05, 0.9, 5)):
            kill(job, run := tmp_path / f"{job}-{number}", share, seconds)
            assert_resumes(job, run)
        start, models = tmp_path / job, {current(tmp_path / job)}

    # On Ray, every process dies at once, as when the power fails.
    run = shutil.copytree(tmp_path / "train", tmp_path / "on-ray")
    killed = Command(tmp_path, "unlearn", run, "--site", "site-1", *flags("compute.backend=ray"))
    killed.watch(until=(run / "requests/0001/rounds.jsonl").exists)
    for process in [killed.process, *killed.survivors()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert killed.process.wait() == -signal.SIGKILL
    # A process counts as a zombie a moment before its last thread lets go of the lock.
    wait_until(lambda: not killed.survivors() and not RunFolder(run).busy(), 30)
    models.add(current(tmp_path / "train"))
    assert_resumes("unlearn", run)


def sums_of(run):
    return [RunFolder(run).history.summed_update(f"site-{n}")["fc.bias"].tolist() for n in (1, 2, 3)]


@pytest.mark.slow
def test_a_ray_cluster_of_two_nodes_runs_sites_on_both(tmp_path):
    need_hosts()
    with Network(tmp_path) as network:
        head, other = nodes = network.add("head"), network.add("other")
        address = f"{head.address}:6379"
        for node, role in ((head, ["--head", "--include-dashboard=false"]), (other, ["--address", address])):
            node.hide("/dev/shm")
            own = (f"--node-ip-address={node.address}", "--num-cpus=1", "--object-store-memory=80000000")
            node.run("ray", "start", *role, *own, env={"RAY_TMPDIR": "/dev/shm"})
        job = ("iff-fcu", "run", "--out", "run", *flags(*TINY, f"compute.ray-address={address}"))
        assert "no room" in head.run(*job, *flags("compute.site-gpus=0.5"), status=2).err
        assert "Ray workers: 2, on a cluster of 2 nodes" in head.run(*job).err
        # A site's images are decoded where it runs. On the head, the command's own check has done that too.
        assert all(list(node.home.glob(".cache/iff-fcu/*/images.u8")) for node in nodes)
        wait_until(lambda: not any(node.processes("ray::ClientAppActor") for node in nodes), 30)
    do("run", tmp_path / "in-process")
    assert model_bytes(head.home / "run") == model_bytes(tmp_path / "in-process")


FLAKY = """
import os, pathlib, time
from iff_fcu_app.extend import FedAvg, TrainClient
class Client(TrainClient):
    def fit(self, *arguments):
        if self.name != "site-1" and not (seen := pathlib.Path(__file__).with_name(self.name)).exists():
            seen.touch()
            os._exit(1) if self.name == "site-2" else time.sleep(3600)
        return super().fit(*arguments)
class Flaky(FedAvg):
    client = Client
    def aggregate(self, weights, models):
        from ray._private.internal_api import memory_summary
        print(memory_summary(stats_only=True))
        return self.average(models)
"""


@pytest.mark.slow
def test_a_worker_that_dies_or_hangs_is_replaced_and_no_message_enters_the_object_store(tmp_path):
    (tmp_path / "flaky.py").write_text(FLAKY)
    faults = ("train.strategy=flaky.py:Flaky", "compute.retries=1", "compute.timeout=40", "compute.workers=1")
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0))), SCRIPTS / "iff-fcu"]
    overrides = flags(*TINY, *faults, "model.name=resnet18")
    (command := Command(tmp_path, "train", "--out", "run", *overrides, program=one_core)).finish()
    lines = [line for line in command.err.read_text().splitlines() if "Trying again" in line]
    died, hung = sorted(lines, key=lambda line: "site-3" in line)
    assert "site-2 failed: Its process died" in died and "No reply from site-3" in hung
    do("train", tmp_path / "in-process", "model.name=resnet18")
    assert model_bytes(tmp_path / "run") == model_bytes(tmp_path / "in-process")
    (log,) = (file.read_text() for file in tmp_path.glob("run/logs/*"))
    assert log.count("Plasma memory usage 0 MiB, 0 objects") == 2 and "Objects consumed" not in log


@pytest.mark.slow
def test_with_two_threads_each_both_backends_give_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    overrides = (*TINY, "compute.workers=1", "unlearn.method=ledger", "unlearn.insist=true")
    on_ray = Command(tmp_path, "run", "--out", "ray", *flags(*overrides))
    on_ray.finish()
    api.run(out=tmp_path / "local", overrides=[*overrides, LOCAL], progress=False)
    assert models_in(tmp_path / "ray") == models_in(tmp_path / "local")
    assert f"Threads of each: {min(2, len(os.sched_getaffinity(0)))}." in on_ray.err.read_text()


@pytest.mark.slow
def test_a_failed_job_exits_1(tmp_path):
    command = Command(tmp_path, "run", *flags(*TINY, "compute.timeout=0.01"))
    assert command.finish(1) == ""
    assert re.search(r"Error: (No reply from .*\n){3}The log is .*run\.log", command.err.read_text())


@pytest.mark.slow
def test_flwr_run_works_as_the_readme_shows_it(tmp_path):
    (script,) = re.findall(r"```sh\n([^`]*flwr run \.[^`]*)```", (ROOT / "README.md").read_text())
    small = [each for each in TINY if not each.startswith(("sites.count", "train.rounds"))]
    overrides = " ".join((*small, f"unlearn.method={ROOT}/examples/npo.py:Npo", "options.npo.steps=2"))
    config = f'out="{tmp_path / "run"}" set="{overrides}"'
    script = f"{script.replace('. .venv/bin/activate', '').strip()} --run-config {shlex.quote(config)}"
    need_hosts()
    # Flower leaves its SuperLink running, which ends with the host. Ray needs a short path.
    with contextlib.closing(Host(tmp_path / "home")) as host:
        host.hide("/dev/shm")
        done = host.run("env", "-C", ROOT, "bash", "-ec", script, env={"RAY_TMPDIR": "/dev/shm"})
    assert (tmp_path / "run" / "report.html").exists()
    assert "Error^f is on site-1" in done.out + done.err
    summary = api.status(tmp_path / "run")
    assert (summary.training.rounds, len(summary.sites)) == (3, 2)  # Flower has two nodes by default
    (request,) = summary.requests
    assert (request.method, request.finished) == ("npo:Npo", True)


@needs_isic
@pytest.mark.slow
def test_the_papers_preset_passes_all_four_stages(tmp_path, command):
    published = pretrained_weights("densenet121.tv_in1k")["features.conv0.weight"].numpy()
    few = (
        "train.rounds=1",
        "train.local-steps=1",
        "train.batch-size=4",
        "unlearn.steps=2",
        "recover.rounds=1",
    )
    small = ("data.max-images=48", "sites.count=3", "sites.min-size=4", "unlearn.pool-size=8")
    overrides = flags(f"data.path={ISIC}", "audit.retrains=0", *few, *small)
    status, out, errors = command("run", "isic2018", "--json", *overrides, *flags(LOCAL))
    assert status == 0, errors
    rows = json.loads(out)["rows"]
    assert [row["model"] for row in rows] == ["origin", "iff-fcu"]
    run = RunFolder(tmp_path / "runs" / "isic2018")
    assert (run.spec().architecture, run.spec().image_size) == ("densenet121.tv_in1k", 224)
    result = run.served()[0].checkpoint.result()
    assert result.rounds == 1 and result.details["pool_size"] == 8
    final = load_file(run.path / "model.safetensors")["features.conv0.weight"]
    assert 0 < abs(final - published).max() < 1e-3  # four of Adam's steps from ImageNet's weights


@pytest.mark.slow
def test_a_hospitals_own_table_sites_model_and_checkpoint(clinic, tmp_path):
    (clinic.parent / "my_model.py").write_text(code := manual_code("models")[0])
    exec(code, scope := {})
    torch.manual_seed(0)
    torch.save({"state_dict": scope["build"](2).state_dict()}, clinic.parent / "best.pt")
    conf = clinic.parent / "study.toml"
    conf.write_text(
        '[data]\nformat = "table"\npath = "labels.csv"\n[sites]\nsplit = "column"\n'
        '[model]\nname = "my_model:build"\ncheckpoint = "best.pt"\n'
    )
    command = Command(tmp_path, "run", conf, "--json", *flags(*TINY, f"unlearn.site={CLINICS[1]}"))
    summary = json.loads(command.finish())
    assert (summary["forgotten"], summary["training"]["rounds"]) == (CLINICS[1], 0)
    assert tuple(site["name"] for site in summary["sites"]) == CLINICS

    (clinic.parent / "images" / "02.png").unlink()  # one of the removed site's
    audit = here(api.audit, tmp_path / "runs/study", retrains=2)[0].audit
    assert (audit.retrains, audit.site_answered) == (2, False)
    del sys.modules["my_model"]


@pytest.mark.usefixtures("imagenet")
@pytest.mark.slow
def test_pretrained_weights_reach_the_offline_server(tmp_path):
    overrides = ("model.name=resnet18.a1_in1k", "model.pretrained=true", "train.rounds=1")
    Command(tmp_path, "train", "--out", "run", *flags(*TINY, *overrides)).finish()
    do("train", tmp_path / "in-process", *overrides)
    assert model_bytes(tmp_path / "run") == model_bytes(tmp_path / "in-process")
