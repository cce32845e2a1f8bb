"""What `inspect` and `train` say of data that would silently spoil a study, and the contact sheet."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from iff_fcu_app import api
from iff_fcu_app.data.look_alikes import look_alikes
from tests.support.dicom_files import dicom, save
from tests.support.helpers import CLINIC_CLASSES, CLINICS, TINY, do, edit, flags, here, noise, of_clinic
from tests.support.study import GRAZ, pixels_of

BENIGN, OTHER = CLINIC_CLASSES


def inspect(table, *overrides, **keywords):
    return api.inspect(overrides=[*TINY, *of_clinic(table), *overrides], progress=False, **keywords)


def replacing(*pairs):
    def spoil(table):
        for old, new in pairs:
            edit(table, lambda text, old=old, new=new: text.replace(old, new))

    return spoil


def redrawn(draw, count=1):
    def spoil(table):
        for number in range(count):
            draw(np.random.default_rng(number), table.parent / "images" / f"{number:02}.png")

    return spoil


def png(values):
    return lambda random, file: Image.fromarray(values(random)).save(file)


def lung(random, file):
    save(dicom(random.integers(74, 924, (8, 8), np.uint16), WindowCenter=-600, WindowWidth=1500), file)


def copied(source, target):
    return lambda table: shutil.copy(table.parent / "images" / source, table.parent / "images" / target)


SPOILT = {
    "have next to no contrast": redrawn(png(lambda random: random.integers(120, 125, (8, 8), np.uint8))),
    "data.value-range": redrawn(png(lambda random: random.integers(864, 1264, (8, 8), np.uint16))),
    "lost their contrast in the CT window of level 40 and width 80": redrawn(lung, 3),
    "far from the brain window": redrawn(lung, 3),
    "look like masks": redrawn(png(lambda random: 255 * random.integers(0, 2, (8, 8), np.uint8))),
    "several labels in one cell": replacing((f"02.png,{OTHER}", f"02.png,{OTHER}|{BENIGN}")),
    "class is not known": replacing((f"02.png,{OTHER}", "02.png,-1")),
    "too few training images to be learnt: rare": replacing((f"02.png,{OTHER}", "02.png,rare")),
    "contradictory labels: 1": copied("00.png", "06.png"),
    "'p-000' and 'p0' at Graz": replacing((f"00.png,{BENIGN},Graz,p0", f"00.png,{BENIGN},Graz,P-000")),
    "the group 'unknown'": replacing((",p0\n", ",Unknown\n"), (",p3\n", ",unknown\n")),
}


@pytest.mark.parametrize("words", SPOILT)
def test_each_kind_of_fault_is_named(clinic, words):
    SPOILT[words](clinic)
    found = inspect(clinic)
    assert found.refusal is None and any(words in warning for warning in found.warnings), found.warnings


def test_clean_data_has_no_warning(clinic, command):
    assert json.loads(command("inspect", "--json", *flags(*of_clinic(clinic)))[1])["warnings"] == []
    assert api.inspect(progress=False).warnings == []


def test_folders_of_sites_are_not_taken_for_classes_without_a_word(tmp_path):
    for n in range(40):
        noise(tmp_path / "AB"[n % 2] / "xy"[n // 2 % 2] / f"{n}{'_mask' * (n == 7)}.png", n)
    settings = [*TINY, "data.format=folder", f"data.path={tmp_path}", "sites.min-size=1", "sites.split=iid"]
    subfolders, masks = api.inspect(overrides=settings, progress=False).warnings
    assert "sites.split=column" in subfolders and "7_mask.png" in masks
    found = api.inspect(
        overrides=[*settings, "sites.split=column", "data.exclude=[*_mask.png]"], progress=False
    )
    assert (found.images, found.classes, found.warnings) == (39, ["x", "y"], [])


def test_ids_are_alike_in_their_zeros_separators_and_widths_but_not_in_their_numbers():
    names = ["4", "004", "\uff14", "40", "1-11", "11-1", "123-456", "123456", "a7", "a_07", "b7"]
    assert look_alikes(names) == [["004", "4", "\uff14"], ["123-456", "123456"], ["a7", "a_07"]]


def test_train_prints_the_warnings_and_a_request_names_the_other_spelling(
    clinic, tmp_path, capsys, brief_audit
):
    SPOILT["'p-000' and 'p0' at Graz"](clinic)
    (warning,) = inspect(clinic).warnings
    here(api.train, out=(run := tmp_path / "run"), overrides=[*TINY, *of_clinic(clinic)], progress=True)
    assert " ".join(warning.split()) in " ".join(capsys.readouterr().err.split())
    here(api.unlearn, run, site=GRAZ, patients="p0", method="retrain", insist=True, progress=True)
    assert "look alike: 'p-000'" in capsys.readouterr().err
    assert "similar patient number" in api.certificate(run, request=1, out=tmp_path / "a.html").read_text()


def test_a_real_sites_warnings_reach_the_operator_without_its_files_names(clinic, tmp_path, caplog):
    SPOILT["have next to no contrast"](clinic)
    rows, nodes = clinic.read_text().splitlines(True), {}
    for site in CLINICS:
        (table := clinic.with_name(f"{site}.csv")).write_text(
            "".join([rows[0], *(r for r in rows if site in r)])
        )
        nodes[site] = {"site": site, "data-path": str(table)}
    grid = do("train", tmp_path / "run", "data.format=table", "compute.connection=real", nodes=nodes)
    assert "Warning: at Graz: 1 of the 30 images have next to no contrast" in caplog.text
    assert "00.png" not in repr([exchange.reply.content for exchange in grid.exchanges])


def test_the_contact_sheet_has_the_decoded_pixels_and_a_purge_deletes_it(study):
    found = inspect(study.table)
    assert [sum(by_class.values()) for by_class in found.sites[0].splits.values()] == [
        getattr(found.sites[0], split) for split in ("train", "validation", "test")
    ]
    first = next(row for row in study.rows if row // 2 % 2 == 0)
    pixels = Image.frombytes("RGB", (16, 16), pixels_of(study.files(first // 2)[first % 2]))
    tile = np.array(Image.open(found.contact_sheet))[72:144, 150:222]
    assert np.array_equal(tile, pixels.resize((72, 72), Image.Resampling.NEAREST))
    study.unlearn(patients=f"p{study.trained}", method="auto", overrides=["audit.min-count=100"])
    api.purge(study.run)
    assert not found.contact_sheet.exists()
