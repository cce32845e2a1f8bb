"""What commit e3fc02e stored and promised must keep working. record.py wrote format_1/, so never edit it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from iff_fcu_app import api
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.releases.record import interface
from tests.support.helpers import LOCAL, model_bytes, noise, snapshot
from tests.support.study import pixels_of

RELEASE = Path(__file__).with_name("format_1")
RECORDED_IN = "/srv/study"
MOVED = ("data.path=labels.csv", "model.path=.")


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A copy of the study with its run folder, as the working folder."""
    folder = shutil.copytree(RELEASE / "study", tmp_path / "study")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("IFF_FCU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    sys.modules.pop("tiny_net", None)


def printed(name, study):
    return json.loads((RELEASE / "printed" / f"{name}.json").read_text().replace(RECORDED_IN, str(study)))


def assert_holds(found, expected, place="the top"):
    """`found` may have gained keys, but has every value of `expected`."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), place
        for key, value in expected.items():
            assert_holds(found[key], value, key)
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for own, value in zip(found, expected, strict=True):
            assert_holds(own, value, place)
    else:
        assert found == (pytest.approx(expected, abs=1e-5) if isinstance(expected, float) else expected), (
            place
        )


def keys_in(value, prefix=""):
    """Every path of keys, whatever its place in a list."""
    if isinstance(value, list):
        return {key for each in value for key in keys_in(each, prefix)}
    if isinstance(value, dict):
        inner = (keys_in(each, f"{prefix}{key}.") for key, each in value.items())
        return {prefix + key for key in value}.union(*inner)
    return set()


def test_the_folder_opens_whole_and_unchanged(command, study):
    before, expected = snapshot(study), printed("status", study)
    # The cache belongs to the machine that wrote the folder.
    expected["leftovers"] = [each for each in expected["leftovers"] if each["kind"] == "model"]
    status, out, _ = command("status", study / "run", "--json")
    assert status == 0 and len(expected["requests"]) == 2 and expected["further"] and expected["leftovers"]
    assert_holds(json.loads(out), expected)
    assert snapshot(study) == before


def test_its_report_still_has_its_audit_and_its_comparison(study):
    page = api.report("run", out="page.html").read_text()
    assert f"Verdict: {printed('status', study)['audit']['verdict']}" in page
    assert all(words in page for words in ("Removal of Leeds (part 1)", "Methods side by side", "To round 6"))
    assert "judged by version 1 of the rules" in page and "Basis: approximate" in page
    assert "These verdicts are by version 1" in page


def test_its_first_request_keeps_its_record_and_its_audit(study):
    expected = printed("audit", study)
    summary = api.unlearn("run", site="Graz", overrides=MOVED, progress=False).model_dump(mode="json")
    assert_holds(summary, {key: expected[key] for key in ("forgotten", "audit")})
    assert_holds(summary["requests"][0], expected["requests"][0])
    assert snapshot(study / "run") == snapshot(RELEASE / "study" / "run")


def test_it_predicts_the_same(study):
    found = api.predict("run", "images", overrides=MOVED, progress=False)
    expected = printed("predict", study)["predictions"]
    assert len({each["prediction"] for each in expected}) == 2
    assert_holds([each.model_dump(mode="json") for each in found], expected)


def test_it_takes_an_audit_a_new_request_further_training_and_a_purge(study):
    run, keywords = RunFolder(study / "run"), {"overrides": [*MOVED, LOCAL], "progress": False}
    before = model_bytes(run.path)
    audit = api.audit("run", retrains=1, **keywords).audit
    assert audit.site_answered and audit.further == (2,)
    assert [each.rules for each in run.latest().audits] == [1, 2] and not run.manifest().settings.canary.noise

    summary = api.unlearn("run", site="Leeds", insist=True, **keywords)
    assert [request.site for request in summary.requests] == ["Graz", "Leeds (part 1)", "Leeds"]
    assert summary.audit.site_answered and model_bytes(run.path) != before
    assert list(run.latest().record.remaining) == ["Linz", "Wien"]
    assert keys_in(printed("unlearn-site", study)) <= keys_in(summary.model_dump(mode="json"))

    assert api.train_more("run", to_round=7, **keywords).further[-1].finished
    assert api.purge("run").leftovers == [] and not run.origin.has_model


def test_its_records_lack_the_methods_traits_which_are_found_all_the_same(study):
    file = study / "run/requests/0002/request.json"
    file.write_text(file.read_text().replace('"method": "iff-fcu"', '"method": "retrain"'))
    by_ledger, by_retraining = RunFolder(study / "run").requests()
    assert (by_ledger.replaces_weights, by_ledger.planned_rounds([2])) == (False, 6)
    assert (by_retraining.replaces_weights, by_retraining.planned_rounds([2])) == (True, 6)


def test_its_settings_files_mean_what_they_meant(study):
    stored = json.loads((study / "run/manifest.json").read_text().replace(RECORDED_IN, str(study)))[
        "settings"
    ]
    copy = study / "run/settings.toml"
    copy.write_text(copy.read_text().replace(RECORDED_IN, str(study)))
    for file in (copy, study / "study.toml"):
        assert_holds(load_settings(file).model_dump(mode="json", by_alias=True), stored)


def test_every_public_name_parameter_and_flag_is_still_there():
    released, current = json.loads((RELEASE / "interface.json").read_text()), interface()
    for module in ("api", "extend"):
        assert set(released[module]) <= set(current[module])
    for name, flags in released["flags"].items():
        assert set(flags) <= set(current["flags"][name]), name
    for name, parameters in released["parameters"].items():
        positional = [each for each in parameters if "positional" in each]
        assert set(parameters) <= set(current["parameters"][name]), name
        assert current["parameters"][name][: len(positional)] == positional, name


def test_the_program_runs(study):
    shutil.copy(RELEASE / "program.py", study)
    done = subprocess.run([sys.executable, "program.py", LOCAL], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "The program has run to its end.\n"), done.stderr


def test_it_is_upgraded_and_then_takes_every_command_of_format_2(study, seen):
    run, keywords = study / "run", {"overrides": [*MOVED, LOCAL], "progress": False}
    table, rows = study / "labels.csv", (study / "labels.csv").read_text().splitlines()
    assert "has no chain" in api.verify(run).limits[0]
    (study / "labels.csv").write_text("\n".join(rows[:-1]))
    with pytest.raises(InputError, match="iff-fcu upgrade"):
        api.train_more(run, to_round=7, accept_new_data=True, **keywords)
    table.write_text("\n".join(rows))
    before = api.partition(run, **keywords)
    assert_holds(
        api.upgrade(run, **keywords).model_dump(mode="json")["requests"], printed("status", study)["requests"]
    )
    assert (
        model_bytes(run) == model_bytes(RELEASE / "study" / "run")
        and api.partition(run, **keywords) == before
    )
    assert "Nothing proves" in api.verify(run).limits[0] and RunFolder(run).manifest().format == 2

    header = rows[0].split(",")
    cells = {study / row.split(",")[0]: dict(zip(header, row.split(","), strict=True)) for row in rows[1:]}
    of_graz, of_part, kept = (
        Path(
            next(
                each.path
                for each in before
                if (each.site, each.removed, each.split) == (site, removed, "train")
            )
        )
        for site, removed in (("Graz", True), ("Leeds", True), ("Linz", False))
    )
    patient = cells[kept]["group"]
    rows = [row for row in rows if patient not in row.split(",")]
    table.write_text("\n".join(rows))
    assert (
        api.unlearn(run, site="Linz", patients=patient, method="retrain", insist=True, **keywords)
        .rows[-1]
        .basis
        == "exact"
    )

    shutil.copy(of_graz, study / "images" / "copy.png")
    new_scan = noise(study / "images" / "scan.png", 7)
    added = [
        cells[of_graz] | {"path": "images/copy.png", "site": "Wien"},
        cells[of_part] | {"path": "images/scan.png"},
    ]
    table.write_text("\n".join([*rows, *(",".join(each.values()) for each in added)]))
    seen.clear()
    summary = api.train_more(run, to_round=7, accept_new_data=True, insist=True, **keywords)
    size = RunFolder(run).spec().image_size
    assert seen and not seen & {pixels_of(of_graz, size), pixels_of(new_scan, size)}
    # Its records cannot tell whether all of the earlier removals' pictures are known.
    assert [each.basis for each in summary.requests] == ["approximate", "approximate", "exact"]
    api.rollback(run)
    assert api.purge(run).leftovers == [] and api.verify(run)
    assert {label for _, label in RunFolder(run).request(2).record.part.part.gaps} <= {
        -1,
        *RunFolder(run).manifest().markers.values(),
    }
    page = api.certificate(run, request=2, out="page.html")
    assert "protected against changes only since" in page.read_text() and api.verify(page)


def test_a_patient_whose_rows_went_before_the_upgrade_can_leave_but_not_provably(study):
    rows, keywords = (
        (study / "labels.csv").read_text().splitlines(),
        {"site": "Linz", "method": "retrain", "insist": True},
    )
    patient = next(row for row in rows if "Linz" in row).split(",")[rows[0].split(",").index("group")]
    (study / "labels.csv").write_text("\n".join(row for row in rows if patient not in row.split(",")))
    before, overrides = model_bytes(study / "run"), [*MOVED, LOCAL, "unlearn.accept-changed-data=true"]
    summary = api.unlearn("run", patients=patient, overrides=overrides, progress=False, **keywords)
    assert model_bytes(study / "run") != before and summary.requests[-1].basis == "approximate"


def test_a_folder_that_contradicts_itself_gets_no_chain(study):
    shutil.copy(study / "run/origin/model.safetensors", study / "run/requests/0001")
    assert "not the model that request 1 has on record" in api.verify("run").failure
    with pytest.raises(InputError, match="not the model that request 1"):
        api.certificate("run", request=1, out="page.html")
    assert not (study / "run" / "chain").exists()
