"""A bad model never becomes the current one, and the operator can hold a model and go back."""

import shutil
from unittest import mock

import numpy as np
import pytest

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.messages import to_record
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.helpers import TINY, do, here, model_bytes, noise, snapshot
from tests.support.study import MARY

pytestmark = pytest.mark.usefixtures("brief_audit")
SOUND = (
    "sites.split=iid",
    "data.max-images=600",
    "train.local-steps=25",
    "train.rounds=4",
    "train.learning-rate=5e-3",
)


def spoiling(round_number, change):
    """One site returns `change(name, array)` in that round."""

    def tamper(exchange):
        if exchange.site == "site-2" and exchange.config.get("server-round") == round_number:
            weights = {
                name: np.asarray(change(name, array), array.dtype)
                for name, array in exchange.returned.items()
            }
            exchange.reply.content["arrays"] = to_record(weights)
        return exchange.reply

    return tamper


def one_answer(name, array):
    return array + 1e4 * (np.arange(len(array)) == 0) if name == "fc.bias" else array


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    do("train", folder := tmp_path_factory.mktemp("sound"), *SOUND)
    return folder


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda name, array: -array if name.endswith("running_var") else array,
            "site-2 returned negative variances",
        ),
        (lambda name, array: array * 1e20 if array.ndim == 4 else array, "outputs are NaN or infinite"),
    ],
)
def test_a_model_that_gives_no_numbers_is_never_current(tmp_path, trained, change, words):
    with pytest.raises(JobError, match=words):
        do("train", tmp_path / "new", tamper=spoiling(2, change))
    assert not (tmp_path / "new" / "model.safetensors").exists()
    before = model_bytes(trained)
    with pytest.raises(JobError, match=words):
        here(api.train_more, trained, to_round=3, tamper=spoiling(1, change))
    assert model_bytes(trained) == before


def test_a_training_that_collapses_in_its_last_round_gives_no_model_unless_the_operator_insists(tmp_path):
    with pytest.raises(JobError, match=r"collapsed in its training.*fell from.*--insist"):
        do("train", tmp_path, *SOUND, tamper=spoiling(4, one_answer))
    with pytest.raises(InputError, match="no model yet"):
        api.predict(tmp_path, noise(tmp_path / "a.png", 0))
    summary, grid = here(api.train, out=tmp_path, overrides=[*TINY, *SOUND], insist=True)
    assert summary.rows[0].accuracy < 20 and not any(each.kind == "train" for each in grid.exchanges)


def test_the_flag_that_the_error_names_works_for_a_whole_run_too(command):
    with mock.patch.object(api, "run", side_effect=JobError("Enough.")) as run:
        command("run", "--insist")
    assert run.call_args.kwargs["overrides"] == ["train.insist=true", "unlearn.insist=true"]


def test_an_exact_removal_is_damaged_once_further_training_has_collapsed(sound, tmp_path):
    run = shutil.copytree(sound, tmp_path / "run")
    assert here(api.unlearn, run, site="site-1", method="retrain")[0].audit.verdict == "forgotten"
    here(api.train_more, run, to_round=5, insist=True, tamper=spoiling(1, one_answer))
    assert here(api.audit, run, retrains=0)[0].audit.verdict == "damaged"


def test_further_training_that_collapses_is_withheld_and_can_be_taken_back(sound, tmp_path):
    run = shutil.copytree(sound, tmp_path / "run")
    with pytest.raises(JobError, match=r"collapsed in further training.*--insist"):
        here(api.train_more, run, to_round=5, tamper=spoiling(1, one_answer))
    held = api.status(run).held
    assert model_bytes(run) == model_bytes(sound) and held.score < 5 and held.score_before > 20
    with pytest.raises(JobError, match="collapsed"):
        api.approve(run)
    assert api.approve(run, insist=True).rows[0].accuracy < 20
    assert api.rollback(run).rows[0].accuracy > 25 and model_bytes(run) == model_bytes(sound)
    assert api.verify(run) and here(api.train_more, run, to_round=5)[0].rows[0].accuracy > 25


def test_a_held_model_waits_for_approval_and_is_the_same(trained, tmp_path, command):
    twin, before = shutil.copytree(trained, tmp_path / "twin"), model_bytes(trained)
    for job, keywords in (
        (api.train_more, {"to_round": 3}),
        (api.unlearn, {"site": "site-1", "method": "auto"}),
    ):
        here(job, twin, **keywords)
        summary, _ = here(job, trained, hold=True, **keywords)
        assert model_bytes(trained) == before != summary.held.path.read_bytes() == model_bytes(twin)
        assert "`iff-fcu approve` takes it" in command("status", trained)[1]
        if job is api.unlearn:
            assert summary.requests[0].state == "held" and not summary.sites[0].removed
            with pytest.raises(InputError, match="Approve its model first"):
                api.train_more(trained, to_round=4)
        assert api.approve(trained).held is None
        assert (before := model_bytes(trained)) == model_bytes(twin) and api.verify(trained)
    with pytest.raises(InputError, match="No finished model waits"):
        api.approve(trained)


def test_a_model_that_was_held_before_a_request_can_never_be_approved(trained):
    here(api.train_more, trained, to_round=3, hold=True)
    here(api.unlearn, trained, site="site-1", method="auto")
    with pytest.raises(InputError, match="No finished model waits"):
        api.approve(trained)
    api.purge(trained)
    assert not list(trained.glob("origin/**/*.safetensors"))


def test_a_rollback_goes_back_over_trainings_but_never_over_a_request(study):
    study.grow(to_round=3)
    study.unlearn(site=MARY, method="auto")
    served = model_bytes(study.run)
    study.grow(to_round=4)
    fourth = model_bytes(study.run)
    study.add_site("Linz")
    study.grow(to_round=5)
    study.grow(to_round=6, hold=True)
    assert len(api.rollback(study.run).further) == 3
    summary = api.rollback(study.run)
    assert model_bytes(study.run) == fourth and "Linz" not in [site.name for site in summary.sites]
    run = RunFolder(study.run)
    assert run.sums_of(run.timeline().latest_model())

    for to_round, words in ((2, "Every earlier model holds St. Mary's"), (9, "those of round 3, 4")):
        with pytest.raises(InputError, match=words):
            api.rollback(study.run, to_round=to_round)
    api.rollback(study.run, to_round=3)
    before = snapshot(study.run)
    for keywords in ({}, {"request": 1}):
        with pytest.raises(InputError, match=r"holds (St. Mary's|the data)"):
            api.rollback(study.run, **keywords)
    assert model_bytes(study.run) == served and snapshot(study.run) == before and api.verify(study.run)


def test_an_audit_does_not_speak_for_another_model_of_as_many_rounds(study):
    study.unlearn(site=MARY, method="auto")
    study.grow()
    assert here(api.audit, study.run)[0].requests[0].current
    api.rollback(study.run)
    study.add_site("Linz")
    assert not study.grow()[0].requests[0].current


def test_a_mistaken_request_is_withdrawn_only_by_name_and_the_chain_tells(study):
    study.unlearn(method="auto", hold=True)
    with pytest.raises(InputError, match="add --request 1"):
        api.rollback(study.run)
    assert api.rollback(study.run, request=1).requests == []
    assert RunFolder(study.run).chain.links()[-1].event == "request 1 discarded before it was served"
