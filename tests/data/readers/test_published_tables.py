"""Label tables and folders in the layouts in which they are published."""

import gzip
import re
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app import api
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.dataset import SPLITS
from iff_fcu_app.data.readers.lookup import look_up
from iff_fcu_app.data.readers.value_maps import mapped
from tests.support.helpers import SAVED_AS, do, edit, here, noise, of_clinic, quiet, write_clinic
from tests.support.study import GRAZ

SMALL = ("sites.count=2", "sites.split=iid", "sites.min-size=1")
N = range(24)


def write(root, header, rows, files, name="labels.csv"):
    for number, file in enumerate(files):
        noise(root / file, number)
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text("\n".join([header, *rows]) + "\n")
    return root / name


def read(path, *overrides):
    kind = "folder" if path.is_dir() else "table"
    settings = load_settings("digits", [f"data.format={kind}", f"data.path={path}", *SMALL, *overrides])
    return Assignment(settings.data, settings.sites, None, quiet).dataset


def labels(dataset):
    return {
        source.stem: dataset.labels.names[code]
        for source, code in zip(dataset.sources, dataset.labels.codes, strict=True)
    }


def as_advised(table, *overrides):
    """Reads a table whose rows find no file, with the setting that the error gives."""
    with pytest.raises(InputError, match="finds its file") as error:
        read(table, *overrides)
    assert "skip" not in str(error.value)
    return read(table, *overrides, shlex.split(str(error.value).partition("Add --set ")[2])[0])


@pytest.mark.parametrize("saved", SAVED_AS)
def test_nih_has_file_names_in_several_folders_and_several_findings_in_a_cell(tmp_path, saved):
    findings = ["No Finding", "Effusion", "Mass|Effusion", "Mass"]
    rows = [f"{n:02}.png,{findings[n % 4]},{n // 2}" for n in N]
    files = [f"images_00{n // 12}/images/{n:02}.png" for n in N]
    table = write(tmp_path / "my data", "Image Index,Finding Labels,Patient ID", rows, files)
    edit(table, SAVED_AS[saved])
    columns = (
        "data.path-column=Image Index",
        "data.label-column=Finding Labels",
        "data.group-column=Patient ID",
    )
    dataset = as_advised(table, *columns, "data.label-map={No Finding=normal, *Effusion*=effusion, *=}")
    assert labels(dataset) == {f"{n:02}": "effusion" if n % 4 else "normal" for n in N if n % 4 < 3}
    assert len(set(dataset.groups)) == 12 and "Left out by data.label-map" in dataset.notes[0]


def test_chexpert_has_paths_from_above_its_table_blank_labels_and_the_patient_in_the_path(tmp_path):
    files = [f"CheXpert/train/patient{n // 2:02}/study{n % 2}/view1.jpg" for n in N]
    values = ["1.0", "", "0.0", "-1.0"]
    rows = [f"{file},{values[n % 4]}" for n, file in enumerate(files)]
    table = write(tmp_path, "Path,Edema", rows, files, "CheXpert/train.csv")
    names = 'data.label-map={"1.0"="edema", ""="normal", "0"="normal", "-1"=""}'
    dataset = as_advised(table, "data.label-column=Edema", names, "data.group-folder=2")
    assert dataset.sources == [tmp_path / file for n, file in enumerate(files) if n % 4 < 3]
    assert dataset.labels.codes.tolist() == [0, 1, 1] * 6
    assert [dataset.group_names[group] for group in dataset.groups[:3]] == [
        "patient00",
        "patient00",
        "patient01",
    ]


def test_isic2019_has_bare_ids_and_a_column_for_each_class(tmp_path):
    rows = [f"ISIC_{n},{float(n % 2 == 0)},{float(n % 2)},0.0" for n in N]
    table = write(tmp_path, "image,MEL,NV,UNK", rows, [f"Input/ISIC_{n}.jpg" for n in N])
    with pytest.raises(InputError, match=r"data\.class-columns"):
        read(table, "data.path-column=image")
    settings = ("data.path-column=image", "data.class-columns=[MEL,NV,UNK]")
    dataset = as_advised(table, *settings)
    assert dataset.labels.names == ("MEL", "NV") and labels(dataset) == {
        f"ISIC_{n}": ("MEL", "NV")[n % 2] for n in N
    }
    edit(table, lambda text: text.replace("ISIC_3,0.0", "ISIC_3,1.0"))
    with pytest.raises(InputError, match=r"mark several classes with 1.*: 5 \(ISIC_3\)"):
        read(table, *settings)


def test_rsna_pneumonia_has_a_row_for_each_box_and_one_id_for_the_image_and_the_patient(tmp_path):
    rows = [f"a-{n},{box},{n % 2}" for n in N for box in range(1 + n % 2)]
    table = write(tmp_path, "patientId,x,Target", rows, [f"stage_2_train_images/a-{n}.png" for n in N])
    settings = ("data.path-column=patientId", "data.group-column=patientId", "data.label-column=Target")
    assert labels(as_advised(table, *settings)) == {f"a-{n}": str(n % 2) for n in N}


def test_a_name_that_fits_two_files_is_refused_until_one_is_excluded(tmp_path):
    files = [f"{kind}/{n}.png" for kind in ("images", "masks") for n in N]
    table = write(tmp_path, "path,label", [f"{n},{n % 2}" for n in N], files)
    with pytest.raises(InputError, match="fits several files"):
        read(table, f"data.images={tmp_path}")
    dataset = read(table, f"data.images={tmp_path}", "data.exclude=[MASKS/*]")
    assert {source.parent.name for source in dataset.sources} == {"images"} and not dataset.notes


def test_a_gzipped_table_with_numbered_splits(tmp_path):
    table = write(
        tmp_path, "path,label,split", [f"{n}.png,{n % 2},{n // 18}" for n in N], [f"{n}.png" for n in N]
    )
    (packed := tmp_path / "labels.csv.gz").write_bytes(gzip.compress(table.read_bytes()))
    with pytest.raises(InputError, match="They have '0', '1'"):
        read(packed)
    assert np.bincount(read(packed, "data.split-map={0=train,1=test}").splits).tolist() == [18, 0, 6]
    assert read(packed, "data.split-column=").splits is None
    packed.write_bytes(packed.read_bytes()[:-30])
    with pytest.raises(InputError, match="is damaged"):
        read(packed)


@pytest.mark.parametrize("layout", ["{site}/{label}", "{site}/{split}/{label}", "{split}/{site}/{label}"])
def test_folders_can_name_the_sites(tmp_path, layout):
    places = [{"site": "AB"[n % 2], "label": "xy"[n // 2 % 2], "split": SPLITS[n // 8]} for n in N]
    for n, place in enumerate(places):
        noise(tmp_path / layout.format(**place) / f"{n}.png", n)
    dataset = read(tmp_path, "sites.split=column")
    for row, source in enumerate(dataset.sources):
        place = places[int(source.stem)]
        assert dataset.sites.names[dataset.sites.codes[row]] == place["site"]
        assert labels(dataset)[source.stem] == place["label"]
        assert dataset.splits is None or SPLITS[dataset.splits[row]] == place["split"]
    assert (
        len(dataset.sources) == 24
        and (dataset.splits is None) == ("split" not in layout)
        and not dataset.warnings
    )


def test_other_names_of_split_folders_can_be_mapped(tmp_path):
    for n in N:
        noise(tmp_path / ("training_set", "test_set")[n // 18] / "ab"[n % 2] / f"{n}.png", n)
    assert "named like splits" in read(tmp_path).warnings[0].text
    dataset = read(tmp_path, "data.split-map={training_set=train,test_set=test}", "data.label-map={a=benign}")
    assert dataset.labels.names == ("b", "benign") and np.bincount(dataset.splits).tolist() == [18, 0, 6]
    assert not dataset.warnings


def test_an_image_that_was_looked_up_can_be_deleted_after_its_removal(tmp_path, brief_audit):
    table, run = write_clinic(tmp_path / "clinic"), tmp_path / "run"
    edit(table, lambda text: re.sub(r"images/(\d+)\.png", r"\1", text))
    do("train", run, *of_clinic(table), f"data.images={table.parent}")
    (listing := tmp_path / "list.txt").write_text("00.png")
    here(api.unlearn, run, site=GRAZ, images=listing, method="retrain", insist=True)
    (table.parent / "images" / "00.png").unlink()
    assert here(api.train_more, run, to_round=3, insist=True)[0].further[0].changed == []


@given(st.lists(st.lists(st.sampled_from(["a", "b", "a.1"]), min_size=1, max_size=3), min_size=1, max_size=8))
def test_a_name_finds_exactly_the_files_that_end_in_it(paths):
    names = ["/".join(steps) for steps in paths]
    files = sorted({f"/root/{name}.png" for name in names})
    assert look_up(names, files) == [
        [file for file in files if file.endswith(f"/{name}.png")] for name in names
    ]


def test_an_equal_value_goes_before_the_patterns_and_those_go_in_order():
    names = {"*a*": "first", "*b*": "second", "AB": "equal", "[x]?*": "literal", "*": ""}
    assert mapped(["ab", "ba", "b", "c", "first", "[x]?z", "xz"], names) == {
        **{"ab": "equal", "ba": "first", "b": "second", "c": None},
        **{"first": None, "[x]?z": "literal", "xz": None},
    }


def test_a_new_name_that_is_also_an_old_value_is_mapped_like_any_other(tmp_path):
    table = write(tmp_path, "path,label", [f"{n}.png,{n % 4}" for n in N], [f"{n}.png" for n in N])
    dataset = read(table, "data.label-map={3=1,*=0}")
    assert labels(dataset) == {str(n): str(int(n % 4 == 3)) for n in N}
    assert dataset.caught_by_star.endswith("for 0: '0', '1', '2'.")


def test_the_patients_folder_and_the_exclusions_are_those_of_the_file_that_is_found(tmp_path):
    files = [f"pat{n // 4}/{n:03}.png" for n in N]
    table = write(tmp_path, "path,label,group", [f"{n:03},{n % 2},x{n}" for n in N], files)
    settings = (f"data.images={tmp_path}", "data.group-folder=1", "data.exclude=[pat1/*,000.png]")
    with pytest.raises(InputError, match=r"Both data\.group-folder and the column 'group'"):
        read(table, *settings)
    dataset = read(table, *settings, "data.group-column=")
    assert [dataset.group_names[group] for group in dataset.groups] == [
        f"pat{n // 4}" for n in N if n and n // 4 != 1
    ]
