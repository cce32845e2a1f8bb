import csv
import io

import openpyxl
import pytest

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.readers import label_tables
from tests.support.helpers import (
    CLINIC_CLASSES,
    CLINICS,
    SAVED_AS,
    assign,
    edit,
    noise,
    of_clinic,
    tiny,
    with_rows,
)


def read(table, *overrides):
    return assign(tiny(*of_clinic(table), *overrides))


def assert_is_the_clinic(assignment, folder):
    dataset, patients = assignment.dataset, [number // 2 for number in range(90)]
    assert dataset.sources == [folder / "images" / f"{number:02}.png" for number in range(90)]
    assert (assignment.classes, assignment.names) == (CLINIC_CLASSES, CLINICS)
    assert dataset.labels.codes.tolist() == [patient % 2 for patient in patients]
    assert dataset.sites.codes.tolist() == [patient % 3 for patient in patients]
    assert dataset.groups.tolist() == patients


def as_workbook(table, *titles):
    book = openpyxl.Workbook()
    book.active["A1"] = "Notes on the study"
    for title in titles:
        sheet = book.create_sheet(title)
        for row in [["Exported in March"], [], *csv.reader(io.StringIO(table.read_text()))]:
            sheet.append([int(cell) if cell.isdigit() else cell for cell in row])
    book.save(table.with_suffix(".xlsx"))
    return table.with_suffix(".xlsx")


@pytest.mark.parametrize("variant", SAVED_AS)
def test_tables_as_spreadsheets_save_them(clinic, variant):
    edit(clinic, SAVED_AS[variant])
    assert_is_the_clinic(read(clinic), clinic.parent)


def test_a_workbook_is_read_from_the_sheet_that_has_the_header(clinic):
    assert_is_the_clinic(read(as_workbook(clinic, "Images")), clinic.parent)
    with pytest.raises(InputError, match="several sheets of images: 2024, 2025"):
        read(as_workbook(clinic, "2024", "2025"))
    edit(clinic, lambda text: text + "a.png,,Graz,\n")
    with pytest.raises(InputError, match=r"empty label: 94 \(a.png\)"):
        read(as_workbook(clinic, "Images"))


def test_paths_may_be_absolute_and_columns_may_have_other_names(clinic, tmp_path):
    text = clinic.read_text().replace("images/", f"{clinic.parent}/images/")
    (tmp_path / "a.tsv").write_text(text.replace("path,label,site,group", "File,Dx,Centre,Patient ID"))
    names = {"path": "file", "label": "dx", "site": "centre", "group": "Patient ID"}
    assignment = read(tmp_path / "a.tsv", *(f"data.{role}-column={name}" for role, name in names.items()))
    assert_is_the_clinic(assignment, clinic.parent)
    with pytest.raises(InputError, match=r"columns path, label, site .* 'File', 'Dx'.*data.path-column"):
        read(tmp_path / "a.tsv")
    with pytest.raises(InputError, match="columns path, label, site, patient"):
        read(clinic, "data.group-column=patient")


@pytest.mark.parametrize(
    ("benign", "malignant", "classes"),
    [
        ("10", "2.0", ("2", "10")),
        ("None", "true", ("None", "true")),
        ("01", "1", ("01", "1")),
        ("1.5", "15", ("1.5", "15")),
        ("-1", "1", ("-1", "1")),
        ("HER2-", "HER2", ("HER2", "HER2-")),
    ],
)
def test_labels_stay_text_and_numbers_sort_as_numbers(clinic, benign, malignant, classes):
    edit(clinic, lambda text: text.replace("benign", benign).replace("malignant", malignant))
    assert (
        read(clinic).classes
        == read(as_workbook(clinic, "a") if benign != "01" else clinic).classes
        == classes
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("images/00.png,malignant,Graz,p0", r"disagree about one image: 2 \(.*00.png\), 92 \("),
        ("images/00.png,benign,Graz,p7", r"disagree about one image: 2 \(.*00.png\), 92 \("),
        ("a.png,,Graz,p", r"empty label: 92 \(a.png\)"),
        (",benign,Graz,p", "empty path: 92"),
        ("a.png,benign,,p", r"empty site: 92 \(a.png\)"),
        ("a.png,NA,Graz,p", "NA or an empty label: 92"),
        ("a.png,benign,Graz,1.23457E+15", "spreadsheet has rounded"),
        (
            'a.png,benign,Graz,"\nb.png,benign,Graz,p\nc.png,benign,Graz,"',
            "quotation mark in line 92 runs on",
        ),
        ('a.png,benign,Graz,"two\nlines"\nb.png,,Graz,p', r"empty label: 94 \(b.png\)"),
        ("a.png,#N/A,Graz,p", "formula's error as their label: 92"),
        ("a.png,Benign,Graz,p", "'Benign' and 'benign' differ only in case or punctuation: see line 92"),
        ("a.png,benign.,Graz,p", "differ only in case or punctuation"),
        ("a.png,benign,St Mary\u2019s <ward-2>,p", "differ only in case or punctuation"),
        ("a.png,benign,GRAZ,p", "differ only in case"),
        ("a.png,benign,Graz,p,more", "not a regular table.* line 92"),
        (f"a.png,{'x' * 201},Graz,p", "1 to 200 characters"),
    ],
)
def test_a_bad_row_is_named(clinic, row, message):
    edit(clinic, lambda text: text + row)
    with pytest.raises(InputError, match=message):
        read(clinic)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "path,label,site\nä.png,a,b".encode("cp1252"), "Save it as 'CSV UTF-8'"),
        ("a.csv", "path,label,site\na.png,a,b".encode("utf-16"), "Save it as 'CSV UTF-8'"),
        ("a.csv", b"", "needs a header"),
        ("a.csv", b"path,label,site\n", "no rows"),
        ("a.csv", b"path,label,site,Label\n", "'label' twice"),
        ("a.xlsx", b"path,label,site\n", "not an xlsx workbook"),
        ("a.xls", b"", "Save it as xlsx"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_table_past_a_limit_is_refused_unread(clinic, monkeypatch):
    monkeypatch.setattr(label_tables.csv, "reader", lambda *_, **__: pytest.fail("It was parsed"))
    edit(clinic, lambda text: text + "\n" * 10_000_000)
    with pytest.raises(InputError, match="over 10,000,000 rows"):
        read(clinic)
    with clinic.open("ab") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="over 1 GiB"):
        read(clinic)


def with_splits(split_of):
    def change(text):
        text = with_rows(lambda rows: [f"{row},{split_of(n)}" for n, row in enumerate(rows)])(text)
        return text.replace("group", "group,split", 1)

    return change


def test_given_splits_hold_and_a_missing_one_comes_from_training(clinic):
    edit(clinic, with_splits(lambda number: "Test" if number >= 72 else "training"))
    split_of = read(clinic).split_of
    assert set(split_of[72:]) == {2} and set(split_of[:72]) == {0, 1}


def test_a_patient_in_two_given_splits_is_refused_unless_allowed(clinic):
    edit(clinic, with_splits(lambda number: "test" if number >= 71 else "train"))
    with pytest.raises(InputError, match=r"70.png \(line 72 of the table\) in train and .*71.png"):
        read(clinic)
    assert read(clinic, "data.keep-groups=false").split_of[71] == 2


def test_what_the_user_is_told(clinic):
    assert read(clinic).notes() == []
    for name in ("extra.JPG", "._00.png"):
        noise(clinic.parent / "images" / name, 0)
    edit(clinic, lambda text: text.replace("group", "remark"))
    unlisted, generated, ungrouped = read(clinic, "sites.split=iid").notes()
    assert unlisted.endswith(f"no row in labels.csv: {clinic.parent}/images/extra.JPG.")
    assert "sites.split=column" in generated and "No grouping" in ungrouped


def test_the_class_order_can_be_set(clinic):
    assignment = read(clinic, "data.classes=[malignant,unsure,benign]")
    assert assignment.dataset.labels.codes[:4].tolist() == [2, 2, 0, 0]
    with pytest.raises(InputError, match=r"classes \(benign\) that are not among data.classes"):
        read(clinic, "data.classes=[malignant,unsure]")


def test_a_patient_typed_in_two_cases_is_one_and_a_trailing_comma_is_nothing(clinic):
    edit(
        clinic,
        with_rows(
            lambda rows: [f"{row}," if n % 2 else row.replace(",p", ",P") for n, row in enumerate(rows)]
        ),
    )
    assert_is_the_clinic(read(clinic), clinic.parent)


def test_nothing_is_dropped_in_silence(clinic):
    edit(clinic, with_splits(lambda number: ""))
    for folder in ("listed", "unlisted"):
        noise(clinic.parent / folder / "a.png", 0)
    edit(clinic, lambda text: text + "\nlisted/a.png,benign,Graz,p0,")
    empty, unlisted = read(clinic).notes()
    assert "split column of labels.csv is empty" in empty and unlisted.endswith("/unlisted/a.png.")

    book = openpyxl.load_workbook(file := as_workbook(clinic, "Graz"))
    book.create_sheet("Leeds").append(["path", "diagnosis", "site"])
    book.save(file)
    with pytest.raises(InputError, match="In the sheet 'Leeds'"):
        read(file)


def test_groups_that_are_no_patients_are_suspected(clinic):
    edit(clinic, with_rows(lambda rows: [row.rpartition(",")[0] + ",control" for row in rows]))
    with pytest.raises(InputError, match="there are 1, of up to 90 images"):
        read(clinic)
