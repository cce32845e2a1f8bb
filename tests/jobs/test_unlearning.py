"""Several sites at once, a site that has gone, and further training."""

import shutil

import numpy as np
import pytest

from iff_fcu_app import api
from iff_fcu_app.audit.verdict import overall
from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support import plain
from tests.support.helpers import (
    CLINICS,
    EQUIPPED,
    TINY,
    do,
    here,
    model_bytes,
    of_clinic,
    open_sites,
    snapshot,
    tiny,
)


def trainers(grid):
    return [(e.site, e.client) for e in grid.exchanges if e.kind == "train"]


def test_several_sites_leave_in_one_request_whatever_their_order(origin, trained, tmp_path):
    twin = shutil.copytree(origin, tmp_path / "twin")
    summary, grid = here(api.unlearn, trained, site=["site-3", "site-1"])
    do("unlearn", twin, "unlearn.site=[site-1,site-3,site-1]")
    assert model_bytes(trained) == model_bytes(twin)
    assert [each for each in trainers(grid) if each[0] != "site-2"] == [
        ("site-1", "IffFcuClient"),
        ("site-3", "IffFcuClient"),
    ]
    assert {e.site for e in grid.exchanges if e.client == "ShareImagesClient"} == {"site-2"}
    assert (summary.forgotten, summary.requests[0].sites) == ("site-1 and site-3", ["site-1", "site-3"])
    assert [site.removed for site in summary.sites] == [True, False, True]

    evaluation = RunFolder(trained).latest().checkpoint.result().evaluation
    forgotten = np.add(evaluation["site-1"]["train"], evaluation["site-3"]["train"])
    assert summary.rows[-1].error_forget == pytest.approx(100 - 100 * forgotten.trace() / forgotten.sum())
    checks = [(check.name, check.site) for check in summary.audit.checks if check.state == "served"]
    assert {("error-forget", "site-1"), ("error-forget", "site-3"), ("macro-f1", None)} <= set(checks)
    assert len(set(checks)) == len(checks) and "Error^f, site-3" in summary.report.read_text()

    before = snapshot(trained)
    for again in (["site-1", "site-3"], "site-3"):
        assert api.unlearn(trained, site=again).forgotten == "site-1 and site-3"
    assert snapshot(trained) == before


def test_retraining_without_several_sites_is_fedavg_on_the_rest(trained):
    do("unlearn", trained, "unlearn.site=[site-1,site-2]", "unlearn.method=retrain")
    plain.assert_same_model(trained, plain.fedavg(trained, tiny(), open_sites(tiny())[2:]))


def test_negation_is_not_undone_by_a_second_site(equipped):
    first = RunFolder(equipped).current_model()["conv1.weight"]
    grid = do("unlearn", equipped, *EQUIPPED, "unlearn.site=[site-1,site-2]", "unlearn.method=not")
    recovery = next(e for e in grid.exchanges if e.client == "TrainClient")
    np.testing.assert_allclose(recovery.arrays["model"]["conv1.weight"], -first)


def test_one_leaving_site_does_not_teach_while_another_is_unlearned(equipped):
    options = ("unlearn.site=[site-1,site-2]", "unlearn.method=puf", "options.puf.mode=regular")
    sites = [site for site, _ in trainers(do("unlearn", equipped, *EQUIPPED, *options))]
    assert [site for site in sites if site != "site-3"] == ["site-1", "site-2"]


def test_a_request_that_names_a_removed_site_again_is_for_the_others(trained):
    do("unlearn", trained, "unlearn.method=finetune")
    do("unlearn", trained, "unlearn.method=finetune", "unlearn.site=[site-1,site-2]")
    assert [request.site for request in api.status(trained).requests] == ["site-1", "site-2"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("unlearn --site site-1 --site site-2 --site site-3", "are the last sites"),
        ("unlearn --site site-1 --site site-9", "Unknown site 'site-9'"),
        ("unlearn --site site-1 --site site-2 --method upga", "one site only"),
        ("unlearn --site site-1 --site site-2 --class 3", "one site at a time"),
        ("train-more --to-round 1", "For 1 more, give --to-round 3"),
        ("train-more --to-round 5 --set train.learning-rate=0.1", "cannot change"),
    ],
)
def test_refusals(command, trained, arguments, words):
    before, (name, *rest) = snapshot(trained), arguments.split()
    status, _, err = command(name, trained, *rest)
    assert status == 2 and words in err and snapshot(trained) == before


def test_a_site_that_has_gone_is_removed_by_a_method_that_does_not_need_it(clinic, tmp_path):
    run, settings = tmp_path / "run", (*of_clinic(clinic), "unlearn.insist=true")
    do("train", run, *settings)
    twin = shutil.copytree(run, tmp_path / "twin")
    do("unlearn", twin, *settings, "unlearn.method=not")

    def silent(exchange):
        return None if exchange.site == "site-1" else exchange.reply

    mute = shutil.copytree(run, tmp_path / "mute")
    grid = do("unlearn", mute, *settings, "unlearn.method=not", tamper=silent)
    assert sum(exchange.site == "site-1" for exchange in grid.exchanges) == 1

    (clinic.parent / "images" / "00.png").unlink()
    with pytest.raises(InputError, match=r"00\.png"):
        api.unlearn(run, site=CLINICS[0])
    summary, _ = here(api.unlearn, run, site=CLINICS[0], method="not", insist=True)
    assert model_bytes(run) == model_bytes(twin) == model_bytes(mute)
    assert not summary.audit.site_answered and [row.error_forget for row in summary.rows] == [None, None]


def test_further_training_goes_on_from_the_current_model_without_the_removed_site(trained, tmp_path):
    do("unlearn", trained, "unlearn.method=finetune")
    served, twin = RunFolder(trained).current_model(), shutil.copytree(trained, tmp_path / "twin")
    summary, grid = here(api.train_more, trained, to_round=4)
    rounds = [e for e in grid.exchanges if e.kind == "train"]
    assert [(e.site, e.config["learning-rate"]) for e in rounds] == [
        (site, pytest.approx(rate)) for rate in (1e-3, 5e-4) for site in ("site-2", "site-3")
    ]
    np.testing.assert_equal(rounds[0].arrays["model"], served)
    assert summary.rows[-1].verdict is None and "trained further since this audit" in summary.warning

    log = twin / "requests/0001/more/4/rounds.jsonl"
    with pytest.raises(JobError):
        here(api.train_more, twin, to_round=4, tamper=lambda e: None if log.exists() else e.reply)
    assert [(each.rounds_done, each.finished) for each in api.status(twin).further] == [(1, False)]
    here(api.train_more, twin, to_round=4)
    before = snapshot(twin)
    api.train_more(twin, to_round=4)
    assert snapshot(twin) == before and model_bytes(twin) == model_bytes(trained)

    with pytest.raises(InputError, match="trained further since, so that cannot be redone"):
        api.unlearn(trained, site="site-1", method="fcu")
    current = RunFolder(trained).current_model()
    grid = do("unlearn", trained, "unlearn.site=site-2", "unlearn.method=fcu")
    np.testing.assert_equal(next(e for e in grid.exchanges if e.kind == "train").arrays["model"], current)
    api.purge(trained)
    assert not list(trained.glob("requests/0001/**/*.safetensors"))


def test_the_audit_and_its_retrains_follow_further_training(origin, trained, tmp_path):
    def reference(run):
        (checkpoint,) = RunFolder(run).retrains(RunFolder(run).latest().record.remaining).finished()
        return checkpoint

    do("unlearn", trained, "unlearn.method=retrain")
    do("audit", trained, "unlearn.method=retrain", "audit.retrains=1")
    do("train-more", trained, "train-more.to-round=4")
    summary, grid = here(api.audit, trained)
    assert sum(client == "TrainClient" for _, client in trainers(grid)) == 4  # the further rounds alone
    audited = next(e for e in grid.exchanges if e.client == "AuditClient").arrays["model"]
    np.testing.assert_equal(audited, RunFolder(trained).current_model())
    assert (summary.audit.further, summary.warning, len(summary.rows)) == ((2,), None, 3)
    assert None not in [row.deviation for row in summary.rows]
    assert [each["round"] for each in reference(trained).log()] == [1, 2, 3, 4]

    # The other way round, retraining must reach the same models.
    twin = shutil.copytree(origin, tmp_path / "twin")
    do("train-more", twin, "train-more.to-round=4")
    assert api.train(out=twin, overrides=TINY).further[0].finished
    with pytest.raises(InputError, match="lacks the further rounds"):
        api.unlearn(twin, site="site-1", method="federaser")
    do("run", twin, "audit.retrains=1", "unlearn.method=retrain")
    assert model_bytes(twin) == model_bytes(trained)
    assert model_bytes(reference(twin).folder) == model_bytes(reference(trained).folder)


def test_checks_from_before_further_training_cannot_vouch_for_the_new_model(trained):
    do("unlearn", trained, "unlearn.method=finetune")
    api.purge(trained)
    do("train-more", trained, "train-more.to-round=3")
    do("audit", trained, "unlearn.method=finetune")
    checks = {check.name: check for check in api.status(trained).audit.checks if check.state == "served"}
    assert checks["membership"].outdated and not checks["macro-f1"].outdated
    passed = [
        checks[name].model_copy(update={"verdict": "forgotten", "finding": "within-margin"})
        for name in ("membership", "macro-f1")
    ]
    passed.append(passed[0].model_copy(update={"name": "noise"}))
    assert overall(passed) == "inconclusive"
    assert overall([check.model_copy(update={"outdated": False}) for check in passed]) == "forgotten"


def test_no_further_training_while_a_request_waits(trained):
    with pytest.raises(JobError):
        do("unlearn", trained, tamper=lambda e: None if e.kind == "train" else e.reply)
    with pytest.raises(InputError, match="request for site-1 has not finished"):
        api.train_more(trained, to_round=3)


def test_an_audit_of_a_folder_that_holds_no_run_trains_nothing(tmp_path):
    with pytest.raises(InputError, match="training has not finished"):
        do("audit", tmp_path / "new")
    assert not (tmp_path / "new").exists()
