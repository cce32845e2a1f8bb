"""Test hosts: namespaces of our own, joined by a bridge, with no route out."""

import os
import shutil
import subprocess
import sysconfig
import time
from itertools import count

import psutil
import pytest

SCRIPTS = sysconfig.get_path("scripts")
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def need_hosts(*programs):
    path = f"{os.environ['PATH']}:/usr/sbin"
    if missing := [
        name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name, path=path)
    ]:
        pytest.skip(f"needs {', '.join(missing)}")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make network namespaces")


def wait_until(condition, seconds=300, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


class Host:
    """It has its own network, processes, mounts and home. All that runs on it ends with it."""

    def __init__(self, home, address=None):
        self.home, self.address, self._numbers = home, address, count(1)
        home.mkdir(parents=True)
        # It lives while its input is open, so not longer than the tests.
        self._holder = psutil.Popen([*UNSHARE, "sh", "-c", "echo; cat"], stdin=-1, stdout=-1)
        self._holder.stdout.readline()
        self.pid = self._holder.children()[0].pid
        ours = ("FLWR_", "RAY_", "IFF_FCU_", "XDG_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
            "HOME": str(home),
            "PATH": f"{SCRIPTS}:{os.environ['PATH']}:/usr/sbin",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # no cloud-metadata probe
        self.run("ip", "link", "set", "lo", "up")

    def start(self, *command, env=None):
        return Program(self, command, self.env | (env or {}), self.home / f"output-{next(self._numbers)}")

    def run(self, *command, status=0, env=None):
        return self.start(*command, env=env).finish(status)

    def hide(self, folder):
        self.run("mount", "-t", "tmpfs", "none", folder)

    def processes(self, word):
        """Those of this host that have `word` in their command."""
        own = os.readlink(f"/proc/{self.pid}/ns/pid")  # noqa: PTH115
        found = []
        for process in psutil.process_iter(["cmdline", "status"]):
            if word in " ".join(process.info["cmdline"] or ()) and process.info["status"] != "zombie":
                found += [process] * (os.path.realpath(f"/proc/{process.pid}/ns/pid").endswith(own))
        return found

    def close(self):
        self._holder.communicate()


class Program:
    def __init__(self, host, command, env, name):
        self._out, self._err = name.with_suffix(".out"), name.with_suffix(".err")
        enter = ["nsenter", f"--target={host.pid}", "--net", "--pid", "--mount", "env", "-C", host.home]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(
                [*map(str, [*enter, *command])], stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.err or self.process.poll() is not None, explain=lambda: self.err)
        assert text in self.err, self.err

    def send(self, signal):
        self.process.children()[0].send_signal(signal)

    def finish(self, status=0):
        wait_until(lambda: self.process.poll() is not None, 900, lambda: self.err)
        assert self.process.returncode == status, self.err
        return self


class Network:
    def __init__(self, folder):
        self._folder, self.hosts = folder, []
        self._switch = Host(folder / "switch")
        self._switch.run("sh", "-ec", "ip link add bridge0 type bridge; ip link set bridge0 up")

    def add(self, name):
        number = len(self.hosts) + 1
        self.hosts.append(host := Host(self._folder / name, f"10.77.0.{number}"))
        # From outside the switch's own processes, since the host is named by its id here.
        in_switch = ["nsenter", f"--target={self._switch.pid}", "--net", "sh", "-ec"]
        link = f"ip link add port{number} type veth peer name eth0 netns {host.pid}"
        plug = f"{link}; ip link set port{number} master bridge0 up"
        subprocess.run([*in_switch, plug], check=True, env=host.env)
        host.run("sh", "-ec", f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        return host

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in (*self.hosts, self._switch):
            host.close()
