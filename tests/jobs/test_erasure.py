"""Requests in the order in which hospitals make them, and what must never train again."""

import json
import shutil

import pytest
from PIL import Image

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.files import size_of
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data import cache
from iff_fcu_app.data.decoding.decoder import Decoder
from tests.support.helpers import (
    SAVED_AS,
    TINY,
    do,
    edit,
    here,
    model_bytes,
    noise,
    of_clinic,
    snapshot,
    with_rows,
)
from tests.support.records import counts_by_class
from tests.support.study import GRAZ, MARY, PART, ZURICH, Study, pixels_of

pytestmark = pytest.mark.usefixtures("brief_audit")
ACCEPT = ["unlearn.accept-changed-data=true"]


def trained_patient(study, site, but=None):
    patients = (int(path[-6:-4]) // 2 for path, place in study.splits().items() if place == (site, "train"))
    return next(patient for patient in patients if patient != but)


def saved_anew(study, file, name):
    """The same picture, in a file with other bytes."""
    Image.open(file).save(copy := file.with_name(name), compress_level=1)
    assert copy.read_bytes() != file.read_bytes()
    return copy


@pytest.mark.parametrize("what", ["files and rows", "files", "listed images"])
def test_a_patient_who_was_deleted_first_leaves_as_one_who_was_not(study, tmp_path, what):
    twin, named = shutil.copytree(study.run, tmp_path / "twin"), {"patients": f"P{study.trained}"}
    here(api.unlearn, twin, site=GRAZ, method="retrain", insist=True, **named)
    if what == "listed images":
        first, second = study.files(study.trained)
        (listing := tmp_path / "list.txt").write_text(f"{first}\n{second.stem}")
        named = {"images": listing}
    if what == "files":
        for file in study.files(study.trained):
            file.unlink()
    else:
        study.delete(study.trained)
    shutil.rmtree(tmp_path / "cache")
    summary, _ = study.unlearn(method="retrain", **named)
    assert model_bytes(study.run) == model_bytes(twin)
    assert (summary.sites[-1].train, summary.rows[-1].basis, summary.audit.site_answered) == (
        2,
        "exact",
        False,
    )
    assert here(api.train_more, study.run, to_round=3, insist=True)[0].further[0].finished


def test_without_the_images_the_default_method_gives_way_and_a_named_one_is_refused(study):
    study.delete(study.trained)
    with pytest.raises(InputError, match=r"iff-fcu needs the images .* --method auto"):
        api.unlearn(study.run, site=GRAZ, patients=f"p{study.trained}", method="iff-fcu")
    (request,) = study.unlearn(patients=f"p{study.trained}")[0].requests
    assert (request.method, request.basis) == (
        "ledger",
        "approximate",
    ) and "have been deleted" in request.choice


def test_another_deleted_patient_must_be_named_or_accepted_and_can_still_leave_later(study):
    first, second = study.trained, study.rows[6] // 2
    study.delete(first)
    study.delete(second)
    with pytest.raises(InputError, match=r"(?s)Name their patients too.*Graz: 2 images deleted"):
        study.unlearn(patients=f"p{first}", method="retrain")
    assert (
        study.unlearn(patients=f"p{first}", method="retrain", overrides=ACCEPT)[0].rows[-1].basis == "exact"
    )
    summary, _ = study.unlearn(patients=f"p{second}", method="auto")
    assert (summary.sites[-1].train, summary.requests[-1].changed) == (2, [])


def test_nothing_of_an_erased_patient_trains_again_under_any_name_or_at_any_site(
    study, seen, tmp_path, command
):
    patient, (first, second) = f"p{study.trained}", study.files(study.trained)
    copies = [saved_anew(study, first, "renamed.png"), saved_anew(study, second, "elsewhere.png")]
    study.unlearn(patients=patient, method="retrain")
    study.delete(study.trained)
    api.purge(study.run)
    shutil.rmtree(tmp_path / "cache")
    seen.clear()

    banned = [*copies, *study.add(GRAZ, patient.upper(), "new-scan")]
    more = ("train-more", study.run, "--set", "compute.backend=local", "--insist", "--to-round")
    status, _, err = command(*more, 3)
    assert status == 0 and "erased patient: 1 at Graz" in err
    study.list(copies[0], GRAZ, "p3" if study.trained != 3 else "p6")
    study.list(copies[1], ZURICH, "somebody")
    status, _, err = command(*more, 4, "--accept-new-data")
    assert status == 0 and "erased patient: 2 at Graz, 1 at Zürich" in err
    summary, _ = study.unlearn(site=MARY, method="retrain")
    cached = b"".join(snapshot(tmp_path / "cache").values())
    assert seen and not any(pixels_of(file) in seen or pixels_of(file) in cached for file in banned)
    assert summary.requests[0].basis == "exact"


def test_a_request_does_not_train_on_its_own_images_under_another_site(study, seen):
    of_graz = {pixels_of(file) for row in study.rows for file in study.files(row // 2)}
    edit(study.table, lambda text: text.replace(f",{GRAZ},", f",{ZURICH},"))
    seen.clear()
    summary, _ = study.unlearn(method="retrain", overrides=ACCEPT)
    study.grow()
    assert seen and not seen & of_graz and summary.requests[0].changed == [ZURICH]


def test_a_removed_site_cannot_come_back_under_another_name(study, seen):
    study.unlearn(method="retrain")
    edit(study.table, lambda text: text.replace(f",{GRAZ},", ",Linz,"))
    with pytest.raises(InputError, match="No training image at Linz"):
        study.grow()


def test_copies_that_another_site_has_always_had_are_left_out_from_the_request_on(study, seen, tmp_path):
    copy = saved_anew(study, study.files(study.trained)[0], "copy.png")
    study.list(copy, ZURICH, f"p{trained_patient(Study(tmp_path / 'other'), ZURICH)}")
    study.grow()
    assert study.splits()[str(copy)] == (ZURICH, "train")
    seen.clear()
    (request,) = study.unlearn(patients=f"p{study.trained}", method="retrain")[0].requests
    assert (request.copies, request.basis) == ([ZURICH], "approximate")
    here(api.train_more, study.run, to_round=4, insist=True)
    api.purge(study.run)
    assert pixels_of(copy) not in seen and pixels_of(copy) not in b"".join(
        snapshot(tmp_path / "cache").values()
    )


def test_one_request_names_patients_at_several_sites(study, tmp_path, seen):
    other = trained_patient(study, ZURICH)
    twin = shutil.copytree(study.run, tmp_path / "twin")
    for site, patient in ((GRAZ, study.trained), (ZURICH, other)):
        here(api.unlearn, twin, site=site, patients=f"p{patient}", method="retrain", insist=True)
    named = {"site": (), "patients": [f"{ZURICH}=p{other}", f"{GRAZ}=p{study.trained}"], "method": "retrain"}
    summary, grid = study.unlearn(**named)
    assert model_bytes(study.run) == model_bytes(twin)
    assert summary.requests[0].sites == [PART, f"{ZURICH} (part 1)"] and len(summary.requests) == 1
    told = {each.site for each in grid.exchanges if f'"p{other}"' in str(each.config)}
    assert told == {"site-3"} and not study.unlearn(**named)[1].exchanges


def test_a_table_of_requests_as_users_save_it(study, tmp_path, command):
    other = trained_patient(study, ZURICH)
    text = (
        f"site,patient,reference,received\n{GRAZ},p{study.trained},DPO-1,2026-03-01\n"
        f"{ZURICH},p{other},DPO-1,2026-03-02\n{GRAZ},p{study.held_out},DPO-2 of "
        f"P{study.held_out},2026-04-01\n"
    )
    (file := tmp_path / "requests.csv").write_text(text)
    (request,) = study.unlearn(site=(), requests=file, method="auto")[0].requests
    assert [
        (each.reference, str(each.received.date()), each.images, each.trained) for each in request.filings
    ] == [
        ("DPO-1", "2026-03-01", 4, 4),
        ("DPO-2 of [patient]", "2026-04-01", 2, 0),
    ]
    before = snapshot(study.run)
    for change in SAVED_AS.values():
        file.write_bytes(change(text).encode())
        assert len(api.unlearn(study.run, requests=file, method="auto", progress=False).requests) == 1
    for bad, words in [
        (text.replace("2026-03-01", "01/03/2026"), "not written as YYYY-MM-DD"),
        (text.replace("2026-03-01", "2999-03-01"), "still to come"),
        (text.replace(f"p{other}", ""), "have no patient"),
        (text.replace(ZURICH, "Zurich"), "Unknown site 'Zurich'"),
        (text.replace(f"p{other}", "nobody"), "has no patient 'nobody'"),
        (text.replace("patient", "name"), "needs the columns site and patient"),
    ]:
        file.write_text(bad)
        status, _, err = command("unlearn", study.run, "--requests", file)
        assert status == 2 and words in err, err
    assert snapshot(study.run) == before


def test_a_patient_of_a_site_that_has_left_does_not_redo_that_removal(study):
    study.unlearn(method="retrain")
    before = snapshot(study.run)
    assert api.unlearn(study.run, site=GRAZ, patients="p0", method="auto").forgotten == GRAZ
    assert snapshot(study.run) == before
    summary, _ = study.unlearn(patients="p0", method="auto", reference="DPO-2")
    assert model_bytes(study.run) == before["model.safetensors"]
    assert [(each.state, each.basis, each.reference) for each in summary.requests] == [
        ("served", "exact", ""),
        ("served", "exact", "DPO-2"),
    ]


def test_a_covered_patient_gets_the_retraining_and_the_reference_that_were_asked_for(study, tmp_path):
    patients = [f"p{study.trained}", f"p{study.rows[6] // 2}"]
    here(
        api.unlearn,
        twin := shutil.copytree(study.run, tmp_path / "twin"),
        site=GRAZ,
        patients=patients,
        method="retrain",
        insist=True,
    )
    study.unlearn(patients=patients, method="finetune")
    summary, _ = study.unlearn(patients=patients[0], reference="DPO-2")
    assert [each.basis for each in summary.requests] == ["approximate"] * 2  # and not "never trained on"
    summary, _ = study.unlearn(patients=patients[1], method="retrain", reference="DPO-3")
    assert [(each.basis, each.reference) for each in summary.requests][::2] == [
        ("exact", ""),
        ("exact", "DPO-3"),
    ]
    assert model_bytes(study.run) == model_bytes(twin)


def test_a_retrain_that_is_due_shows_until_it_is_made_even_after_a_purge(study, command):
    study.unlearn(patients=f"p{study.trained}", method="auto", received="2020-01-01", retrain_by="2020-02-01")
    study.delete(study.trained)
    api.purge(study.run)
    assert "request 1 is OVERDUE since 2020-02-01" in command("status", study.run)[1]
    summary, _ = study.unlearn(site=(), request=1)
    assert [(each.basis, each.retrain_by) for each in summary.requests] == [("exact", None)] * 2
    assert str(summary.requests[0].received.date()) == "2020-01-01"
    assert not study.unlearn(site=(), request=1)[1].exchanges and api.verify(study.run)


def test_an_imported_model_may_have_seen_a_patient_whom_a_draw_holds_out(study, tmp_path):
    settings = (*of_clinic(study.table), f"model.checkpoint={study.run / 'model.safetensors'}")
    do("train", run := tmp_path / "imported", *settings)
    summary, _ = here(api.unlearn, run, site=GRAZ, patients=f"p{study.held_out}", insist=True)
    assert model_bytes(run) != model_bytes(run / "origin") and summary.sites[-1].train == 2


def test_a_patient_at_several_generated_sites_leaves_them_all_or_none(clinic, tmp_path):
    edit(
        clinic,
        lambda text: text.replace(",p1\n", ",p0\n").replace(",p2\n", ",p0\n").replace(",p3\n", ",p0\n"),
    )
    settings = ("data.format=table", f"data.path={clinic}", "sites.split=iid", "data.keep-groups=false")
    do("train", run := tmp_path / "run", *settings)
    with pytest.raises(InputError, match=r"also has images at site-2.* --site site-1 --site site-2"):
        api.unlearn(run, site="site-1", patients="p0")
    here(api.unlearn, run, site=["site-1", "site-2"], patients="p0", method="auto", insist=True)
    assert sum(image.removed for image in api.partition(run, progress=False)) == 8


def test_requests_decode_only_their_own_images_and_copy_nothing(study, tmp_path, monkeypatch):
    decoded, decode_all = [], Decoder.decode_all
    monkeypatch.setattr(
        Decoder, "decode_all", lambda self, samples: decoded.extend(samples) or decode_all(self, samples)
    )
    before = size_of(tmp_path / "cache")
    patients = [study.rows[place] // 2 for place in (0, 2, 4, 6, 8)]
    for patient in patients:
        study.unlearn(patients=f"p{patient}", method="auto")
    assert {int(each.source.stem) // 2 for each in decoded} == set(patients)  # for their fingerprints
    assert size_of(tmp_path / "cache") < 1.5 * before


def test_a_site_that_has_lost_its_assignment_cannot_train_on_what_was_removed(study):
    study.unlearn(patients=f"p{study.trained}", method="auto")
    shutil.rmtree(RunFolder(study.run).sites_folder)
    with pytest.raises(InputError, match=r"assignment .* is missing"):
        study.grow()


def test_purge_reaches_a_cache_that_another_shell_has_filled(study, tmp_path, monkeypatch):
    study.unlearn(patients=f"p{study.trained}", method="auto")
    monkeypatch.setenv("IFF_FCU_CACHE", str(tmp_path / "another"))
    assert [each.path.parent for each in api.status(study.run).leftovers if each.kind == "cache"] == [
        tmp_path / "cache"
    ]
    assert api.purge(study.run).leftovers == []
    cached = b"".join(snapshot(tmp_path / "cache").values())
    assert {
        image.tobytes() for image in study.graz.train.images if image.tobytes() not in cached
    } == study.pixels(study.trained)


def test_after_a_purge_no_record_gives_the_diagnosis_even_by_subtraction(study):
    def found(site):
        return counts_by_class([json.loads(file.read_text()) for file in study.run.rglob("*.json")], site)

    here(api.compare, study.run, sites=MARY, methods="finetune")
    study.unlearn(site=MARY, method="auto")
    study.add(GRAZ, f"p{study.rows[6] // 2}", "new")
    study.grow()
    study.unlearn(patients=f"p{study.trained}", method="auto")
    assert len(found(GRAZ)) == 3 and len(found(PART)) == 1
    summary = api.purge(study.run)
    assert len(found(GRAZ)) == 1 and not found(PART) and api.verify(study.run)
    assert RunFolder(study.run).latest().record.part.selection == "" and summary.sites[-1].train == 2
    assert not (study.run / "logs").exists()

    before = snapshot(study.run)
    assert api.unlearn(study.run, site=GRAZ, patients=f"p{study.trained}").forgotten == PART
    assert snapshot(study.run) == before
    assert here(api.audit, study.run, site=MARY, retrains=1)[0].forgotten == MARY
    assert "Graz" in api.report(study.run).read_text()
    assert study.unlearn(site=ZURICH, method="auto")[0].requests[-1].method == "ledger"


def test_a_full_disk_does_not_keep_a_purge_from_deleting(study, tmp_path, monkeypatch):
    study.unlearn(patients=f"p{study.trained}", method="auto")
    earlier, fsync = study.run / "origin" / "model.safetensors", cache.os.fsync

    def only_once_there_is_room(file):
        if earlier.exists():
            raise OSError(28, "No space left on device")
        fsync(file)

    monkeypatch.setattr(cache.os, "fsync", only_once_there_is_room)
    assert api.purge(study.run).leftovers == []


def cached(pixels):
    return any(pixels in file.read_bytes() for file in cache.cache_folder().glob("*/images.u8"))


def test_a_file_that_was_overwritten_leaves_the_cache_too(study):
    noise(file := study.files(study.trained)[0], 999)
    study.unlearn(patients=f"p{study.trained}", method="retrain")
    api.purge(study.run)
    assert not cached(pixels_of(file))


def test_scans_that_were_never_accepted_stay_out_under_another_id(study):
    files = study.add(GRAZ, f"p{study.trained}", "late-a", "late-b")
    api.inspect(overrides=[*TINY, *study.settings], progress=False)  # which caches them
    study.unlearn(patients=f"p{study.trained}", method="retrain")
    api.purge(study.run)
    assert not any(cached(pixels_of(file)) for file in files)
    edit(study.table, with_rows(lambda rows: [row for row in rows if "late-" not in row]))
    study.list(files[0], GRAZ, "merged")
    study.list(files[1], MARY, "moved")
    before = [site.train + site.validation + site.test for site in api.status(study.run).sites]
    assert [site.train + site.validation + site.test for site in study.grow()[0].sites] == before


def test_a_patient_whom_only_a_discarded_training_had_is_erased_everywhere(study):
    study.unlearn(patients=f"p{study.trained}", method="auto")
    files = [file for n in range(6) for file in study.add(GRAZ, f"new{n}", f"new-{n}")]
    study.grow()
    number = next(n for n, file in enumerate(files) if study.splits()[str(file)][1] == "train")
    here(api.audit, study.run, retrains=1)
    assert list(study.run.glob("retrains/*/*/model.safetensors"))
    api.rollback(study.run)
    assert not list(study.run.glob("retrains/*/*/model.safetensors"))
    pixels = pixels_of(files[number])
    assert cached(pixels)
    for file in files:
        file.unlink()
    edit(study.table, with_rows(lambda rows: [row for row in rows if "new-" not in row]))
    study.unlearn(patients=f"new{number}")
    api.purge(study.run)
    page = api.certificate(study.run, request=2, out=study.run.parent / "page.html").read_text()
    assert "The basis: exact" in page and "never learnt" not in page and not cached(pixels)


@pytest.mark.parametrize("waiting", ["request", "further training"])
def test_a_held_model_can_be_approved_after_a_purge(study, waiting):
    study.unlearn(patients=f"p{study.trained}", method="retrain")
    if waiting == "request":
        study.unlearn(
            patients=f"p{trained_patient(study, GRAZ, but=study.trained)}", method="retrain", hold=True
        )
    else:
        study.add(GRAZ, "new", "new-a")
        study.grow(hold=True)
    before = model_bytes(study.run)
    api.purge(study.run)
    assert api.approve(study.run, insist=True).held is None and model_bytes(study.run) != before
    assert study.grow(to_round=4)[0].further[-1].finished and api.verify(study.run)


def test_references_that_differ_only_in_the_id_are_refused(study, tmp_path):
    rows = [f"{GRAZ},p{n},DPO-p{n}" for n in (study.trained, study.held_out)]
    (file := tmp_path / "requests.csv").write_text("\n".join(["site,patient,reference", *rows]))
    with pytest.raises(InputError, match=r"several requests have the reference 'DPO-\[patient\]'"):
        study.unlearn(site=(), requests=file)
