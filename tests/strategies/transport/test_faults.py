"""Sites that die, hang or answer nonsense, a quorum, a full disk and damaged files."""

import errno
import json
import os
import shutil
from itertools import count

import numpy as np
import pytest
from flwr.common.constant import ErrorCode

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.messages import pack_failure, pack_reply, unpack_reply
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs.dispatch import run_job
from tests.support.grid import HANGS, WatchedGrid, flowers_error
from tests.support.helpers import do, model_bytes, tiny


def with_bias(change):
    def fault(exchange):
        reply = unpack_reply(exchange.reply)
        reply.weights["fc.bias"] = change(reply.weights["fc.bias"])
        return pack_reply(reply, exchange.call)

    return fault


def dies(exchange):
    return flowers_error(exchange.call, ErrorCode.NODE_UNAVAILABLE)


FAULTS = {
    "site-2 failed: Its node went offline": dies,
    "site-2 failed: Its process died": lambda e: flowers_error(e.call, ErrorCode.CLIENT_APP_CRASHED),
    "site-2 failed: out of memory": lambda e: pack_failure("out of memory", e.call),
    "No reply from site-2 within compute.timeout = 0.2 seconds": lambda e: HANGS,
    "site-2 returned NaN": with_bias(lambda bias: bias * np.nan),
    "site-2 returned fc.bias as float32.9,.": with_bias(lambda bias: bias[1:]),
}


def at_site_2(fault, calls, kinds=("train",)):
    """In those of its calls, counted from 1."""
    numbers = count(1)
    return lambda e: (
        fault(e) if e.site == "site-2" and e.kind in kinds and next(numbers) in calls else e.reply
    )


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_tried_again_then_stops_the_job_which_resumes(origin, tmp_path, message):
    patient = ("compute.retries=1", "compute.timeout=0.2")
    do("train", tmp_path / "once", *patient, tamper=at_site_2(FAULTS[message], {2}))
    assert model_bytes(tmp_path / "once") == model_bytes(origin)

    with pytest.raises(JobError, match=message):
        do("train", tmp_path / "twice", *patient, tamper=at_site_2(FAULTS[message], {2, 3}))
    assert api.status(tmp_path / "twice").training.rounds_done == 1
    do("train", tmp_path / "twice")
    assert model_bytes(tmp_path / "twice") == model_bytes(origin)


def test_a_restarted_node_is_asked_again_without_a_wait_for_the_timeout(origin, tmp_path):
    def restarts(exchange):
        grid.sessions["site-2"] += 1
        return HANGS

    grid = WatchedGrid(3, at_site_2(restarts, {1}))
    run_job("train", tiny("compute.retries=1"), RunFolder(tmp_path), grid)
    assert model_bytes(tmp_path) == model_bytes(origin)


def test_a_node_that_stays_away_is_named_after_compute_reconnect(tmp_path):
    def leaves(exchange):
        grid.offline.add("site-2")
        return dies(exchange)

    grid = WatchedGrid(3, at_site_2(leaves, {1}))
    with pytest.raises(JobError, match="site-2 failed: Its node is offline"):
        run_job("train", tiny("compute.retries=5", "compute.reconnect=0.1"), RunFolder(tmp_path), grid)


def test_a_quorum_goes_on_on_record_and_the_ledger_still_adds_up(tmp_path):
    three = ("train.rounds=3", "compute.quorum=2")
    grid, run = do("train", tmp_path, *three, tamper=at_site_2(dies, {2})), RunFolder(tmp_path)
    assert api.status(tmp_path).training.absent == {"site-2": [2]}

    # From the messages alone: each round's average over those who answered.
    sizes = {name: site.train_size for name, site in run.manifest().sites.items()}
    calls, sums = [e for e in grid.exchanges if e.kind == "train"], dict.fromkeys(sizes, 0)
    for number in range(3):
        present = [e for e in calls[3 * number : 3 * number + 3] if (e.site, number) != ("site-2", 1)]
        for each in present:
            update = each.returned["fc.weight"].astype(float) - each.arrays["model"]["fc.weight"]
            sums[each.site] += update * sizes[each.site] / sum(sizes[e.site] for e in present)
    for site, expected in sums.items():
        np.testing.assert_allclose(run.history.summed_update(site)["fc.weight"], expected, atol=1e-7)
    trained = run.current_model()["fc.weight"] - run.initial_weights()["fc.weight"]
    np.testing.assert_allclose(sum(sums.values()), trained, atol=1e-7)


def test_too_few_for_the_quorum_stop_the_job(tmp_path):
    with pytest.raises(JobError, match=r"That leaves 1 of the sites, and compute.quorum is 2"):
        do(
            "train",
            tmp_path,
            "compute.quorum=2",
            tamper=lambda e: dies(e) if e.kind == "train" and e.site != "site-1" else e.reply,
        )


@pytest.mark.parametrize(
    ("leaving", "method", "returns"),
    [("site-1", "fcu", True), ("site-2", "fcu", True), ("site-2", "auto", False)],
)
def test_a_request_follows_a_training_that_ended_without_a_site(tmp_path, leaving, method, returns):
    do("train", tmp_path, "compute.quorum=2", tamper=at_site_2(dies, {2, 3}, ("train", "evaluate")))
    assert list(RunFolder(tmp_path).origin.result().evaluation) == ["site-1", "site-3"]
    assert api.status(tmp_path).rows[0].accuracy is not None
    request = (f"unlearn.site={leaving}", f"unlearn.method={method}", "unlearn.insist=true")
    silent = None if returns else at_site_2(dies, range(99), ("query", "train", "evaluate"))
    do("unlearn", tmp_path, *request, tamper=silent, report=True)
    summary = api.status(tmp_path)
    assert summary.requests[0].finished and (summary.rows[0].error_forget is not None) == returns
    assert "A quorum trained without site-2 in round" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("client", ["IffFcuClient", "TrainClient"])
def test_no_quorum_skips_a_step_of_a_request(trained, origin, client):
    with pytest.raises(JobError, match="Its node went offline"):
        do(
            "unlearn",
            trained,
            "compute.quorum=1",
            tamper=lambda e: dies(e) if e.client == client and e.site != "site-3" else e.reply,
        )
    assert model_bytes(trained) == model_bytes(origin)


def test_a_disk_that_fills_at_any_write_leaves_a_whole_model_and_the_job_resumes(tmp_path, monkeypatch):
    writes, room = count(1), float("inf")

    def fsync(_):
        if next(writes) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    do("train", tmp_path / "fills the cache")
    monkeypatch.setattr("iff_fcu_app.core.store.files.os", type("os", (), {"fsync": fsync, "walk": os.walk}))
    do("run", whole := tmp_path / "whole")
    total, models = next(writes) - 1, (model_bytes(whole / "origin"), model_bytes(whole))
    for moment in [*np.random.default_rng(0).choice(total - 4, 5, replace=False), *range(total - 4, total)]:
        folder, writes, room = tmp_path / str(moment), count(1), moment
        with pytest.raises(JobError, match=r"No space left on device. Make room"):
            do("run", folder)
        assert not (folder / "model.safetensors").exists() or model_bytes(folder) in models
        assert not list(folder.rglob("*.partial"))
        room = float("inf")
        do("run", folder)
        assert model_bytes(folder) == models[1] and api.status(folder).audit


def test_one_flipped_bit_in_a_checkpoint_is_named_and_its_remedy_works(origin, tmp_path):
    with pytest.raises(JobError):
        do("train", tmp_path, tamper=at_site_2(dies, {2}))
    content = bytearray((file := tmp_path / "origin" / "checkpoint.safetensors").read_bytes())
    content[-1000] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=f"{file} is damaged.*or delete it"):
        do("train", tmp_path)
    file.unlink()
    do("train", tmp_path)
    assert model_bytes(tmp_path) == model_bytes(origin)


def test_a_setting_from_a_newer_release_is_named(origin, tmp_path):
    manifest = json.loads((file := shutil.copytree(origin, tmp_path / "run") / "manifest.json").read_text())
    manifest["settings"]["train"]["warm-up"] = 3
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="'warm-up', from a newer release"):
        api.status(file.parent)
