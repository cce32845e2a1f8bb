"""When the record proves a removal exact, and what an audit makes of that."""

import json
import shlex
import shutil

import pytest

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.helpers import CLINICS, assign, do, edit, here, model_bytes, of_clinic, tiny
from tests.support.study import GRAZ, MARY, ZURICH

SMALL = ("audit.min-count=2", "unlearn.insist=true")


def bases(summary):
    """The basis in every place that states it."""
    record = json.loads(summary.shown.record.read_text())
    return {record["basis"], summary.shown.basis, summary.rows[-1].basis, summary.audit.basis}


@pytest.mark.parametrize(
    ("method", "basis"),
    [
        ("retrain", "exact"),
        ("scratch", "exact"),
        ("finetune", "approximate"),
        ("benchmarks.controls:Independent", "approximate"),  # a user's method is not taken at its word
    ],
)
def test_only_retraining_is_exact(trained, method, basis):
    summary, _ = here(api.unlearn, trained, site="site-1", method=method, insist=True)
    assert bases(summary) == {basis} and summary.rows[0].basis is None
    assert (summary.audit.verdict == "forgotten") == (basis == "exact")
    page = summary.report.read_text()
    assert page.index(f"Basis: {basis}.") < page.index("Verdict:")


def test_every_row_of_a_comparison_has_its_basis(trained):
    comparison, _ = here(api.compare, trained, sites="site-1", methods=["finetune", "retrain"])
    for rows in (comparison.rows, comparison.trials):
        assert [row.basis for row in rows] == [None, "exact", "approximate", "exact"]
    assert comparison.rows[-1].verdict == "forgotten"


def test_retraining_is_forgotten_even_if_the_site_has_gone(trained):
    def silent(exchange):
        return None if exchange.site == "site-1" else exchange.reply

    summary, _ = here(api.unlearn, trained, site="site-1", method="retrain", insist=True, tamper=silent)
    assert (summary.audit.verdict, summary.audit.site_answered) == ("forgotten", False)


def held_out_patient(clinic):
    assignment = assign(tiny(*of_clinic(clinic)))
    last_test_row = assignment.rows[CLINICS[0]][-1]
    return assignment.dataset.group_names[assignment.dataset.groups[last_test_row]]


def test_a_patient_who_was_never_trained_on_is_exact_unless_origin_was_imported(clinic, tmp_path):
    do("train", run := tmp_path / "run", *of_clinic(clinic), *SMALL)
    shutil.copy(run / "model.safetensors", checkpoint := tmp_path / "elsewhere.safetensors")
    do(
        "train",
        imported := tmp_path / "imported",
        *of_clinic(clinic),
        *SMALL,
        f"model.checkpoint={checkpoint}",
    )
    request = {"site": CLINICS[0], "patients": held_out_patient(clinic)}

    summary, _ = here(api.unlearn, run, **request)
    assert bases(summary) == {"exact"} and summary.audit.verdict == "forgotten"
    summary, _ = here(api.unlearn, imported, **request)
    assert bases(summary) == {"approximate"} and summary.audit.verdict == "inconclusive"
    assert model_bytes(imported) != model_bytes(imported / "origin")  # today's split says nothing of its past


def test_retraining_from_imported_weights_proves_nothing(origin, tmp_path):
    files = (f"model.checkpoint={origin}/model.safetensors", f"model.downgraded={origin}/initial.safetensors")
    do("run", tmp_path, *files, *SMALL, "unlearn.method=retrain")
    assert bases(api.status(tmp_path)) == {"approximate"}


def test_retraining_is_not_exact_if_another_site_holds_a_copy(clinic, tmp_path):
    shutil.copy(clinic.parent / "images" / "00.png", clinic.parent / "images" / "02.png")
    do("run", run := tmp_path / "run", *of_clinic(clinic), *SMALL, "unlearn.method=retrain")
    summary = api.status(run)
    assert bases(summary) == {"approximate"} and f"images were at {CLINICS[1]}" in summary.audit.limits[0]


def test_a_held_out_copy_of_an_image_that_left_in_an_earlier_part_is_not_exact(clinic, tmp_path):
    assignment = assign(tiny(*of_clinic(clinic)))
    trained_on, held_out = assignment.rows[CLINICS[1]][0], assignment.rows[CLINICS[0]][-1]
    shutil.copy(*(assignment.dataset.sources[row] for row in (trained_on, held_out)))
    do("train", run := tmp_path / "run", *of_clinic(clinic), *SMALL)
    for site, row in ((CLINICS[1], trained_on), (CLINICS[0], held_out)):
        patient = assignment.dataset.group_names[assignment.dataset.groups[row]]
        summary, _ = here(api.unlearn, run, site=site, patients=patient, method="finetune", insist=True)
    assert bases(summary) == {"approximate"} and "(part 1)" in summary.audit.limits[0]


def test_a_site_is_not_exactly_removed_while_copies_of_its_earlier_part_remain(clinic, tmp_path):
    shutil.copy(clinic.parent / "images" / "00.png", clinic.parent / "images" / "02.png")
    do("train", run := tmp_path / "run", *of_clinic(clinic), *SMALL)
    here(api.unlearn, run, site=CLINICS[0], patients="p0", method="finetune", insist=True)
    compared, _ = here(api.compare, run, sites=[CLINICS[0]], methods=["retrain"], retrains=1)
    assert "exact" not in {row.basis for row in compared.rows}
    summary, _ = here(api.unlearn, run, site=CLINICS[0], method="retrain", insist=True)
    assert bases(summary) == {"approximate"}
    assert "exact" not in {row.basis for row in here(api.audit, run, retrains=1)[0].rows}


def test_a_redo_that_makes_the_same_model_keeps_its_verdict(trained):
    def redo(method):
        return here(api.unlearn, trained, site="site-1", method=method, insist=True)[0].audit

    redo("finetune")
    request = RunFolder(trained).latest()
    request.add_audit(request.record.audit.model_copy(update={"verdict": "residue", "rounds": 4}))
    assert [redo(method).verdict for method in ("retrain", "finetune")] == ["forgotten", "residue"]


def test_retraining_is_not_exact_if_the_sites_rows_were_filed_under_another(clinic, tmp_path):
    do("train", run := tmp_path / "run", *of_clinic(clinic), *SMALL)
    edit(clinic, lambda text: text.replace(CLINICS[0], CLINICS[2]))
    keywords = {"method": "retrain", "insist": True, "overrides": ["unlearn.accept-changed-data=true"]}
    summary, _ = here(api.unlearn, run, site=CLINICS[0], **keywords)
    assert bases(summary) == {"approximate"} and summary.audit.verdict == "inconclusive"


def test_the_command_that_an_inconclusive_audit_names_settles_it(clinic, tmp_path, command):
    run = tmp_path / "my run"
    do("train", run, *of_clinic(clinic), "compute.backend=local")
    _, out, _ = command("unlearn", run, "--site", CLINICS[1], "--method", "finetune", "--insist")
    assert "Verdict: inconclusive" in out and str(tmp_path) not in (run / "report.html").read_text()
    (line,) = [line for line in out.splitlines() if line.startswith("To settle it")]
    status, out, _ = command(*shlex.split(line.split("`")[1])[1:], "--json")
    printed = json.loads(out)
    assert (status, printed["audit"]["verdict"], printed["next_step"]) == (0, "forgotten", None)


def test_an_earlier_request_is_checked_against_todays_model(trained):
    first, _ = here(api.unlearn, trained, site="site-1", method="finetune", insist=True)
    second, _ = here(api.unlearn, trained, site="site-2", method="retrain", insist=True)
    assert [request.current for request in second.requests] == [False, True]
    assert "inconclusive in an earlier model" in second.report.read_text()

    again, grid = here(api.audit, trained, site="site-1", retrains=1)
    assert {e.site for e in grid.exchanges if e.client == "AuditClient"} == {"site-1"}
    assert {e.site for e in grid.exchanges if e.kind == "train"} == {"site-3"}
    assert (again.forgotten, again.audit.later_request, again.warning) == ("site-1", 2, None)
    # The later retraining has made this removal exact too.
    assert (again.audit.basis, again.rows[-1].basis, again.rows[-1].verdict) == (
        "exact",
        "exact",
        "forgotten",
    )
    assert json.loads(again.shown.record.read_text())["basis"] == "approximate"
    assert all(request.current for request in again.requests)
    then, now = ({c.name: c for c in each.audit.checks if c.state == "served"} for each in (first, again))
    assert now["membership"].before == then["membership"].before
    assert now["membership"].candidate != then["membership"].candidate
    assert api.status(trained).rows == second.rows

    assert not here(api.audit, trained, site="site-1")[1].exchanges
    assert here(api.audit, trained)[0].rows[1].error_forget is not None
    with pytest.raises(InputError, match=r"No request has removed 'site-3'.*'site-1', 'site-2'"):
        api.audit(trained, site="site-3")


def test_an_earlier_part_keeps_its_canaries_and_a_purge_leaves_only_outdated_figures(tmp_path):
    do("train", tmp_path, "canary.noise=0.2", *SMALL)
    keywords = {"site": "site-2", "method": "finetune", "insist": True}
    first, _ = here(api.unlearn, tmp_path, classes=["0", "1", "2"], **keywords)
    for classes in (["3", "4"], ["5", "6"]):
        here(api.unlearn, tmp_path, classes=classes, **keywords)
    again, _ = here(api.audit, tmp_path, site="site-2 (part 1)")
    then, now = ({c.name: c for c in each.audit.checks if c.state == "served"} for each in (first, again))
    assert again.audit.site_answered and now["noise"].before == then["noise"].before != 0

    here(api.unlearn, tmp_path, **keywords)
    api.purge(tmp_path)
    last, grid = here(api.audit, tmp_path, site="site-2 (part 1)")
    assert not any(e.client in ("AuditClient", "CanaryClient") for e in grid.exchanges)
    assert last.audit.verdict != "forgotten" and all(
        c.outdated for c in last.audit.checks if c.name == "noise"
    )


def test_no_later_retraining_ends_the_doubt_about_changed_data_until_that_site_leaves(study):
    study.add(ZURICH, "unknown", "recompressed")
    study.unlearn(method="retrain", overrides=["unlearn.accept-changed-data=true"])
    study.unlearn(site=MARY, patients="p1", method="retrain")
    again, _ = here(api.audit, study.run, site=GRAZ, retrains=1)
    assert "exact" not in {row.basis for row in again.rows} and again.audit.verdict != "forgotten"
    assert "cannot be redone exactly" in again.next_step

    study.unlearn(site=ZURICH, method="retrain")
    assert here(api.audit, study.run, site=GRAZ)[0].audit.basis == "exact"


def test_a_doubt_that_came_after_a_request_outlasts_the_retraining_for_it(study):
    study.unlearn(method="finetune")
    study.add(ZURICH, "unknown", "recompressed")
    study.unlearn(site=MARY, patients="p1", method="finetune", overrides=["unlearn.accept-changed-data=true"])
    summary, _ = study.unlearn(site=(), request=1)
    assert (
        bases(summary) == {"approximate"} and f"the data of {ZURICH} had changed" in summary.audit.limits[0]
    )


def test_a_trial_is_not_exact_if_a_site_has_joined_with_copies(study):
    shutil.copy(study.files(study.trained)[0], study.add_site("Linz")[0])
    study.grow()
    compared, _ = here(api.compare, study.run, sites=[GRAZ], methods=["retrain"], retrains=1)
    assert "exact" not in {row.basis for row in compared.rows} and compared.rows[-1].verdict != "forgotten"
