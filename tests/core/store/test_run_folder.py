import json
import shutil
import subprocess
import sys

import pytest

from iff_fcu_app import api
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.readers.isic2018 import IMAGES
from iff_fcu_app.jobs.planning.folders import new_run_folder
from iff_fcu_app.jobs.planning.run_settings import request_settings
from tests.support.helpers import TINY, assign, do, model_bytes, snapshot, tiny, write_isic


def failing_at(number):
    seen = []

    def tamper(exchange):
        seen.append(exchange.site)
        return None if len(seen) == number else exchange.reply

    return tamper


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert len(do("run", folder, "audit.retrains=1").exchanges) == 53
    return folder


# In turn: node discovery, the assignment, both rounds, the evaluation, each step of the request, the
# reference retrain, and the audit's BatchNorm and evaluation. The leaving site's silence would not stop the
# last two.
@pytest.mark.parametrize(
    "message", [1, 4, 5, 8, 11, 14, 16, 18, 20, 21, 23, 25, 27, 29, 31, 35, 38, 40, 44, 49, 52]
)
def test_a_run_stopped_at_any_step_resumes_to_the_same_bytes(uninterrupted, tmp_path, message):
    with pytest.raises(JobError):
        do("run", tmp_path, "audit.retrains=1", tamper=failing_at(message))
    if 13 < message <= 32:
        assert model_bytes(tmp_path) == model_bytes(uninterrupted / "origin")
        assert not api.status(tmp_path).requests[0].finished
    grid = do("run", tmp_path, "audit.retrains=1")
    assert len(grid.exchanges) <= 53 - message + 3 + 11  # discovery, and at most the method's step again
    resumed, whole = snapshot(tmp_path), snapshot(uninterrupted)
    # These are named by keyed hashes, and a resumed request adds a link.
    by_chance = ("chain/", "sites/", "pictures/")
    assert api.verify(tmp_path) and all(name.startswith(by_chance) for name in resumed.keys() ^ whole.keys())
    for name in whole:
        if name.endswith(".safetensors"):
            assert resumed[name] == whole[name], name


def test_a_round_that_was_logged_but_not_checkpointed_is_logged_once(tmp_path):
    with pytest.raises(JobError):
        do("train", tmp_path, tamper=failing_at(8))
    history = tmp_path / "origin" / "rounds.jsonl"
    history.write_text(history.read_text() + '{"round": 2, "sec')
    assert api.status(tmp_path).training.rounds_done == 1
    do("train", tmp_path)
    assert [json.loads(line)["round"] for line in history.read_text().splitlines()] == [1, 2]


def test_repeating_finished_jobs_changes_nothing(trained):
    do("unlearn", trained)
    before = snapshot(trained)
    assert api.train(out=trained, overrides=TINY).training.finished
    assert api.run(out=trained, overrides=TINY).forgotten == "site-1"
    assert api.unlearn(trained, site="site-1").rows[-1].model == "iff-fcu"
    assert snapshot(trained) == before


def test_an_unfinished_request_blocks_other_sites_and_may_change_its_method(origin, trained, tmp_path):
    with pytest.raises(JobError):
        do("unlearn", trained, tamper=failing_at(9))
    with pytest.raises(InputError, match="request for site-1 has not finished"):
        api.unlearn(trained, site="site-2")
    twin = shutil.copytree(origin, tmp_path / "twin")
    for run in (trained, twin):
        do("unlearn", run, "unlearn.method=finetune")
    assert model_bytes(trained) == model_bytes(twin)


def test_a_repeated_request_keeps_its_own_method(trained):
    with pytest.raises(JobError):
        do("unlearn", trained, "unlearn.method=fcu", tamper=failing_at(8))
    methods = [
        request_settings(RunFolder(trained), [f"unlearn.site=site-{n}"]).unlearn.method for n in (1, 2)
    ]
    assert methods == ["fcu", "iff-fcu"]
    do("unlearn", trained, "unlearn.method=fcu")
    assert api.unlearn(trained, site="site-1").rows[-1].model == "fcu"


@pytest.mark.parametrize("lost", ["origin", "requests/0001"])
def test_a_lost_stage_never_brings_a_removed_site_back(trained, isic, lost):
    do("unlearn", trained)
    do("unlearn", trained, "unlearn.site=site-2")
    shutil.rmtree(trained / lost)
    before = snapshot(trained)
    for job in ("train", "run", "unlearn"):
        with pytest.raises(InputError, match=f"{lost}/.* is missing"):
            do(job, trained)
    assert snapshot(trained) == before
    assert len(api.predict(trained, isic)) == 90


def test_earlier_models_may_be_deleted(trained):
    do("unlearn", trained)
    (trained / "origin" / "model.safetensors").unlink()
    do("unlearn", trained, "unlearn.site=site-2")
    assert [row.model for row in api.status(trained).rows] == ["origin", "iff-fcu"]


def test_a_finished_run_does_not_answer_for_other_data(isic, tmp_path):
    run, data = tmp_path / "run", ["data.format=isic2018", "sites.split=iid"]
    with pytest.raises(InputError, match=r"data.path: .*nowhere does not exist"):
        do("train", run, *data, "data.path=nowhere")
    do("train", run, *data, f"data.path={isic}")
    copy, other = shutil.copytree(isic, tmp_path / "copy"), write_isic(tmp_path / "other", 92)
    assert api.train(out=run, overrides=[*TINY, *data, f"data.path={copy}"]).training.finished
    with pytest.raises(InputError, match="are not those that"):
        api.train(out=run, overrides=[*TINY, *data, f"data.path={other}"])


def test_what_a_served_request_rules_out(trained):
    do("unlearn", trained)
    with pytest.raises(InputError, match="has requests for site-1"):
        api.run(out=trained, overrides=[*TINY, "unlearn.site=site-2"])
    do("unlearn", trained, "unlearn.site=site-2")
    with pytest.raises(InputError, match=r"with unlearn.method = 'iff-fcu'.* Another site has been removed"):
        api.unlearn(trained, site="site-1", method="fcu")
    with pytest.raises(InputError, match="site-3 is the last site"):
        api.unlearn(trained, site="site-3")
    with pytest.raises(InputError, match="has requests for site-1, site-2"):
        api.run(out=trained, overrides=[*TINY, "audit.retrains=1"])  # it would train on site-2
    assert api.unlearn(trained, site="site-1").forgotten == "site-1"


def test_the_lock_keeps_jobs_out_and_dies_with_its_holder(trained):
    code = (
        "import sys, pathlib; from iff_fcu_app.core.store.run_folder import RunFolder\n"
        "with RunFolder(pathlib.Path(sys.argv[1])).locked(): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, trained], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        assert api.status(trained).busy
        for attempt in (lambda: api.unlearn(trained, site="site-1"), lambda: do("unlearn", trained)):
            with pytest.raises(InputError, match="Another job"):
                attempt()
        holder.kill()
    assert not api.status(trained).busy
    do("unlearn", trained)


def test_data_may_move_and_a_removed_sites_may_go_but_none_may_change(isic, tmp_path):
    run, data = tmp_path / "run", ("data.format=isic2018", "sites.split=iid")
    do("run", run, *data, f"data.path={isic}")
    moved = isic.rename(tmp_path / "moved")
    here = (*data, f"data.path={moved}", "unlearn.site=site-2")
    with pytest.raises(InputError, match="does not exist"):
        api.unlearn(run, site="site-2")

    sites = assign(tiny(*here))
    for row in sites.rows["site-1"]:
        sites.dataset.sources[row].unlink()
    image = sites.dataset.sources[sites.rows["site-3"][0]]
    original = image.read_bytes()
    image.write_bytes(next(file for file in (moved / IMAGES).iterdir() if file != image).read_bytes())
    with pytest.raises(InputError, match="images or labels of site-3 are not those"):
        api.unlearn(run, site="site-2", overrides=[f"data.path={moved}"])
    image.write_bytes(original)
    do("unlearn", run, *here)
    assert api.status(run).forgotten == "site-2"


def test_default_folders_are_always_new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [new_run_folder(conf).path.name for conf in ("digits", "digits", "conf/digits.toml", "a.toml")]
    assert names == ["digits", "digits-2", "digits-3", "a"]


def test_the_stored_settings_start_an_equal_run(origin):
    assert load_settings(origin / "settings.toml") == RunFolder(origin).manifest().settings == tiny()


@pytest.mark.parametrize("file", ["manifest.json", "origin/result.json", "model.json", "model.safetensors"])
def test_a_damaged_file_is_named(trained, isic, file):
    (trained / file).write_bytes((trained / file).read_bytes()[:50])
    with pytest.raises(InputError, match=f"{file} is damaged"):
        api.status(trained)
        api.predict(trained, isic)


def test_a_newer_format_is_refused(trained):
    (trained / "manifest.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="newer release"):
        api.status(trained)
