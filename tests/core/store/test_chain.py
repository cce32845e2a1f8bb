"""Every change to a record or a model shows, and an interruption is no such change."""

import hashlib
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.helpers import do, here, model_bytes, noise, snapshot

pytestmark = pytest.mark.usefixtures("brief_audit")


@pytest.fixture(scope="module")
def eventful(origin, tmp_path_factory, brief_audit):
    run = shutil.copytree(origin, tmp_path_factory.mktemp("eventful") / "run")
    do("unlearn", run, "unlearn.method=auto")
    do("train-more", run, "train-more.to-round=3")
    do("unlearn", run, "unlearn.site=site-2", "unlearn.method=auto")
    here(api.audit, run, retrains=1)
    return run


@pytest.fixture
def run(eventful, tmp_path):
    return shutil.copytree(eventful, tmp_path / "run")


def test_the_chain_can_be_checked_with_nothing_of_ours(eventful, command):
    key, previous, models = load_pem_public_key((eventful / "public-key.pem").read_bytes()), None, []
    for file in sorted(eventful.glob("chain/[0-9]*.json")):
        link = json.loads(file.read_bytes())
        signature = bytes.fromhex(link.pop("signature"))
        key.verify(signature, json.dumps(link, sort_keys=True, separators=(",", ":")).encode())
        assert link["previous"] == previous
        previous = hashlib.sha256(file.read_bytes()).hexdigest()
        models += [link["model_after"]] * (link["model_after"] != link["model_before"])
    folders = ("origin", "requests/0001", "requests/0001/more/3", "requests/0002")
    assert models == [hashlib.sha256(model_bytes(eventful / folder)).hexdigest() for folder in folders]
    status, out, _ = command("verify", eventful, "--key", eventful / "public-key.pem")
    assert status == 0 and previous in out and "PRIVATE" not in str(snapshot(eventful))


def test_a_changed_byte_in_any_record_model_or_link_is_found_and_named(run):
    chain, choose = RunFolder(run).chain, random.Random(0)
    files = [
        *chain.files_to_cover(),
        *chain.folder.iterdir(),
        *run.glob("pictures/*"),
        run / "model.safetensors",
    ]
    assert len(files) > 35
    for file in files:
        content = file.read_bytes()
        place = choose.choice([n for n, byte in enumerate(content) if not chr(byte).isspace()])
        file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        result = api.verify(run)
        assert not result and file.name in result.failure, file
        file.write_bytes(content)
    assert api.verify(run)


def edit_verdict(run):
    file = run / "requests/0002/request.json"
    file.write_text(file.read_text().replace('"inconclusive"', '"forgotten"'))


def forge_training(run):
    shutil.copytree(run / "origin", run / "requests/0002/more/9")


def cut_the_last_link(run):
    max(run.glob("chain/[0-9]*.json")).unlink()


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (edit_verdict, "(request 2 audited: inconclusive)"),
        (lambda run: (run / "requests/0002/request.json").unlink(), "0002/request.json is missing"),
        (lambda run: shutil.rmtree(run / "requests/0002"), "0002/request.json is missing"),
        (lambda run: shutil.rmtree(run / "requests/0001/more"), "3/result.json is missing"),
        (
            lambda run: shutil.copy(run / "origin/model.safetensors", run / "requests/0002"),
            "has been changed",
        ),
        (lambda run: shutil.copy(run / "origin/model.safetensors", run), "not the model on record"),
        (forge_training, "is not on record"),
        (cut_the_last_link, "later links"),
        (lambda run: (run / "chain/000002.json").unlink(), "at link 2"),
        (lambda run: shutil.rmtree(run / "chain"), "at link 1"),
    ],
)
def test_every_job_refuses_a_folder_that_is_not_as_recorded(run, command, tamper, words):
    tamper(run)
    before = snapshot(run)
    status, out, _ = command("verify", run)
    assert status == 1 and words in out
    for name, *rest in (
        ("train-more", "--to-round", 9),
        ("unlearn", "--site", "site-3", "--class", 3),
        ("audit", "--retrains", 2),
        ("purge", "--yes"),
        ("certificate", "--request", 2, "--out", "page.html"),
    ):
        status, _, err = command(name, run, *rest)
        assert status == 2 and words in err, name
    assert snapshot(run) == before


def test_an_edited_verdict_is_never_shown_and_a_swapped_model_never_answers(run, origin, tmp_path):
    shutil.copy(origin / "model.safetensors", run)
    with pytest.raises(InputError, match="not the model on record"):
        api.predict(run, noise(tmp_path / "a.png", 0))
    edit_verdict(run)
    for show in (api.status, api.report):
        with pytest.raises(InputError, match="record is broken"):
            show(run)


def test_a_folder_that_another_key_has_signed_for_says_so(run, tmp_path, monkeypatch, command):
    ours = shutil.copy(run / "public-key.pem", tmp_path)
    monkeypatch.setenv("IFF_FCU_KEY", str(tmp_path / "other.key"))
    status, _, err = command("train-more", run, "--to-round", 4, "--set", "compute.backend=local", "--insist")
    assert status == 0 and "last signed by another key" in err
    assert (tmp_path / "other.key").stat().st_mode & 0o077 == 0
    result = api.verify(run)
    assert result and len(result.keys) == 2 and "--key" in result.limits[0]
    assert "signed by another key" in api.verify(run, key=ours).failure


class Killed(BaseException):
    pass


def test_a_job_that_dies_at_any_renaming_leaves_a_chain_that_holds_and_resumes(study, tmp_path):
    """Nothing after the fatal moment may reach the disk, as after kill -9."""
    study.delete(study.trained)
    study.add_site("Linz")
    steps = [
        lambda run: here(
            api.unlearn, run, site="Graz", patients=f"p{study.trained}", method="auto", insist=True
        ),
        api.purge,
        lambda run: here(api.train_more, run, to_round=3, accept_new_data=True, insist=True, hold=True),
        lambda run: api.status(run).held and api.approve(run, insist=True),
        lambda run: api.rollback(run, to_round=2),
    ]
    replace, rename = Path.replace, Path.rename

    def attempt(step, run, fatal):
        moves = []

        def counting(move):
            def counted(source, target):
                if Path(target).is_relative_to(run) and "history" not in Path(target).parts:
                    moves.append(target)
                if len(moves) > fatal:
                    raise Killed
                return move(source, target)

            return counted

        with (
            mock.patch.object(Path, "replace", counting(replace)),
            mock.patch.object(Path, "rename", counting(rename)),
        ):
            step(run)
        return len(moves)

    for number, step in enumerate(steps):
        start = shutil.copytree(study.run, tmp_path / f"start-{number}")
        moves = attempt(step, study.run, 10**6)
        for fatal in random.Random(number).sample(range(moves), min(moves, 7)):
            run = shutil.copytree(start, tmp_path / f"{number}-{fatal}")
            with pytest.raises(Killed):
                attempt(step, run, fatal)
            RunFolder(run).check_record()
            step(run)
            assert model_bytes(run) == model_bytes(study.run) and api.verify(run), (number, fatal)
            assert api.status(run).sites == api.status(study.run).sites


def test_a_damaged_log_of_rounds_costs_only_its_curve(trained):
    (trained / "origin" / "rounds.jsonl").write_text("damaged\n")
    summary, _ = here(api.unlearn, trained, site="site-1", method="auto")
    assert summary.requests[0].state == "served" and summary.report.exists()
