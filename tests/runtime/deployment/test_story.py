"""A consortium's whole life, on hosts of their own with real nginx, TLS and node authentication."""

import json
import random
import shutil
import signal
import sys
import time

import pytest

from iff_fcu_app import api
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.consortium import SITES, configure, running, write_site
from tests.support.helpers import ROOT, edit, flags, noise, snapshot, with_rows
from tests.support.hosts import need_hosts, wait_until
from tests.support.records import counts_by_class
from tests.support.study import pixels_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_width")]
GRAZ, MARY, ZURICH = SITES
PATIENT, FILES = "patient-0-4", ("scan_08.png", "scan_09.png")
TAKE_A_TASK = """
import sys
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.runtime import RuntimeHttpClient
RuntimeHttpClient.from_server_address(sys.argv[1], True, None, []).AcquireTask(AcquireTaskRequest())
"""


@pytest.fixture(scope="module")
def consortium(tmp_path_factory, full_width):
    need_hosts("nginx")
    with running(tmp_path_factory.mktemp("story")) as consortium:
        yield consortium


def killed_and_repeated(server, *arguments, after, seed):
    """Kills the command at a seeded moment soon `after` it has said something, and runs it again."""
    job, run = server.start("iff-fcu", *arguments), RunFolder(server.home / "run")
    job.wait_for(after)
    time.sleep(random.Random(seed).uniform(0, 4))
    job.send(signal.SIGKILL)
    wait_until(lambda: not run.busy() and not server.processes("flwr-serverapp"), 60)
    run.check_record()
    return server.run("iff-fcu", *arguments)


def test_a_site_leaves_a_patient_is_erased_a_site_joins_and_all_is_purged_and_certified(consortium, tmp_path):
    server, graz, zurich = consortium.server, consortium.sites[GRAZ], consortium.sites[ZURICH]
    run, data = server.home / "run", graz.home / "kit" / "data"
    server.run(
        "iff-fcu", "train", "study.toml", "--connection=consortium", "--out=run", *flags("train.rounds=1")
    )

    consortium.nodes[ZURICH].send(signal.SIGTERM)
    consortium.nodes[ZURICH].finish(128 + signal.SIGTERM)
    assert not zurich.processes("python")
    server.run("iff-fcu", "kit", "kit", "--revoke", ZURICH, "--add", "Linz")
    server.run(
        "iff-fcu", "unlearn", "run", "--site", ZURICH, "--method=auto", "--insist", "--retrain-by=2999-01-01"
    )
    assert api.status(run).requests[0].method == "ledger" and api.status(run).requests[0].retrain_by

    erased = [pixels_of(data / name, 32) for name in FILES]
    linz = consortium.network.add("linz")
    shutil.move(server.home / "sites" / "linz", linz.home / "kit")
    write_site(linz.home / "kit" / "data", 3)
    configure(linz.home / "kit", data_path="data/labels.csv", threads=1)
    shutil.move(data / FILES[0], linz.home / "kit" / "data" / "referred.png")
    edit(linz.home / "kit" / "data" / "labels.csv", lambda text: f"{text}referred.png,naevus,referred\n")
    (data / FILES[1]).unlink()
    edit(data / "labels.csv", with_rows(lambda rows: [row for row in rows if not row.endswith(PATIENT)]))
    graz.run("iff-fcu", "request", "kit", "--patient", PATIENT, "--reference=DPO-7", "--received=2026-01-05")
    linz.start("kit/start.sh")
    done = killed_and_repeated(
        server, "unlearn", "run", "--filed", "--method=retrain", "--insist", after="Retraining", seed=0
    )
    assert "Registered, but not in this run: Linz" in done.err

    erased.append(pixels_of(noise(data / "follow_up.png", 99), 32))
    edit(data / "labels.csv", lambda text: f"{text}\nfollow_up.png,naevus,{PATIENT}\n")
    more = ("train-more", "run", "--to-round=2", "--accept-new-data", "--insist")
    done = killed_and_repeated(server, *more, after="Linz joins", seed=1)
    assert "erased patient: 1 at Graz, 1 at Linz" in done.err
    assert api.status(run).further[0].joined == ["Linz"]

    scores = json.loads(server.run("iff-fcu", "evaluate", "run", "--json").out)
    assert scores["sites"].keys() == {GRAZ, MARY, "Linz"} and 0 <= scores["before"]["auroc"] <= 100

    out = server.run("iff-fcu", "purge", "run", "--yes").out
    assert (
        all(f"Receipt from {site}" in out for site in (GRAZ, MARY, "Linz"))
        and f"Not reached: {ZURICH}" in out
    )
    assert "deleted 84 cached images" in zurich.run("iff-fcu", "purge", "kit", "--leave", "--yes").out
    assert not list(zurich.home.glob("kit/state/cache/*/images.u8"))
    for host in (server, linz, *consortium.sites.values()):
        # All but a hospital's own files, and what this test has captured of the programs' output.
        files = {
            name: content
            for name, content in snapshot(host.home).items()
            if not name.startswith(("kit/data/", "output-"))
        }
        words = (
            [PATIENT, *FILES, "follow_up.png", "referred.png"] if host in (server, graz, linz) else [PATIENT]
        )
        traces = [*(pixels[1500:1564] for pixels in erased), *(word.encode() for word in words)]
        assert (
            len(files) > 3
            and [name for name, content in files.items() if any(each in content for each in traces)] == []
        )
    records = [json.loads(file.read_text()) for file in run.rglob("*.json")]
    assert len(counts_by_class(records, GRAZ)) == 1 and not counts_by_class(records, f"{GRAZ} (part 1)")

    for number, answer in ((1, "Partly."), (2, "Yes.")):
        server.run("iff-fcu", "certificate", "run", f"--request={number}", f"--out={number}.html")
        assert answer in (server.home / f"{number}.html").read_text()
    for name in ("2.html", "run/public-key.pem"):
        shutil.copy(server.home / name, graz.home)
    graz.run("iff-fcu", "verify", "2.html", "--key=public-key.pem")
    assert "Verified" in server.run("iff-fcu", "verify", "run", "--key=run/public-key.pem").out


def test_a_site_refuses_code_that_it_has_not_approved(consortium):
    server, graz = consortium.server, consortium.sites[GRAZ]
    for package in ("iff_fcu_app", "strategies", "clients", "conf"):
        shutil.copytree(ROOT / package, server.home / "changed" / package)
    edit(
        server.home / "changed/iff_fcu_app/__init__.py", lambda text: f"{text}open('has-run', 'w').close()\n"
    )
    train = ("iff-fcu", "train", "study.toml", "--connection=consortium", "--out=changed-run")
    refused = server.run(
        *train, *flags(f'sites.names=["{GRAZ}","{MARY}"]'), status=2, env={"PYTHONPATH": "changed"}
    )
    assert "Graz: The site has not approved the code" in refused.err
    assert "refused code" in (graz.home / "kit/state/activity.log").read_text()
    assert (server.home / "has-run").exists() and not list(graz.home.rglob("has-run"))


def test_a_sites_local_port_asks_for_a_login(consortium):
    graz = consortium.sites[GRAZ]
    (executor, *_) = graz.processes("executor.py")
    assert "401" in graz.run(sys.executable, "-c", TAKE_A_TASK, executor.cmdline()[3], status=1).err
