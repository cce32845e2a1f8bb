import numpy as np
import pytest

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.readers.rsna_ich import IMAGES, KINDS, LABELS, read_labels
from tests.support.dicom_files import dicom, save
from tests.support.helpers import SAVED_AS, TINY, assign, do, edit, open_sites, tiny


@pytest.fixture
def rsna(tmp_path):
    """Slices 3k to 3k+2 are of one patient, and every fourth shows blood. Slice 5 needs the repair."""
    rows, random = ["ID,Label"], np.random.default_rng(0)
    for number in range(60):
        values = random.integers(1024, 1104, (16, 16), dtype=np.uint16)
        intercept = 0 if number == 5 else -1024
        values = np.full_like(values, 3096) if number == 5 else values
        file = dicom(values, 12, PatientID=f"ID_p{number // 3}", RescaleIntercept=intercept)
        save(file, tmp_path / IMAGES / f"ID_{number:02}.dcm")
        rows += [f"ID_{number:02}_{k},{int(number % 4 == 0 and k in ('any', 'subdural'))}" for k in KINDS]
    (tmp_path / LABELS).write_text("\n".join(rows) + "\n")
    return tmp_path


def of(root):
    return ("data.format=rsna-ich", f"data.path={root}", "sites.split=iid", "sites.min-size=2")


@pytest.mark.parametrize("variant", SAVED_AS)
def test_tables_as_spreadsheets_save_them(rsna, variant):
    edit(rsna / LABELS, SAVED_AS[variant])
    assert read_labels(rsna / LABELS).to_numpy().tolist() == [[f"ID_{n:02}", n % 4 == 0] for n in range(60)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("ID_00_any,0", r"disagree about one image: 2 \(ID_00_any\), 362 \(ID_00_any\)"),
        ("ID_x_any,0.5", "other than 0 or 1: 362"),
        ("ID_x_any,", "other than 0 or 1: 362"),
        ("ID_x,1", "does not end in one of"),
        ("ID_x_epidural,1", "no `any` row: 362"),
        ("ID_x_any,0\nID_x_epidural,1", "whose `any` is 0: 363"),
    ],
)
def test_bad_rows_are_named(rsna, rows, message):
    edit(rsna / LABELS, lambda text: text + rows)
    with pytest.raises(InputError, match=message):
        read_labels(rsna / LABELS)


def test_a_patient_stays_in_one_site_and_one_split(rsna):
    for _ in ("from the headers", "from the cache"):
        assignment = assign(tiny(*of(rsna)))
        places = {
            (row // 3, site, assignment.split_of[row])
            for site, rows in assignment.rows.items()
            for row in rows
        }
        assert len(places) == 20


@pytest.mark.parametrize(("most", "counts"), [(12, [12, 12]), (20, [20, 15])])
def test_the_balanced_subset(rsna, most, counts):
    assignment = assign(tiny(*of(rsna), f"data.per-class={most}"))
    assert np.bincount(assignment.dataset.labels.codes).tolist() == counts
    assert any("only 15 slices are haemorrhage" in note for note in assignment.notes()) == (most == 20)


def test_repairs_are_counted_and_a_truncated_slice_is_skipped_only_on_request(rsna):
    cut, run = rsna / IMAGES / "ID_07.dcm", rsna / "run"
    cut.write_bytes(cut.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"(?s)data.skip-unreadable.*ID_07.dcm \(line 44 of the table\)"):
        do("train", run, *of(rsna))
    skip = (*of(rsna), "data.skip-unreadable=true")
    do("train", run, *skip)
    records = RunFolder(run).manifest().sites.values()
    assert [name for record in records for name in record.skipped] == [str(cut)]
    assert sum(record.size for record in records) == 59
    assert sum(record.repaired for record in records) == api.inspect(overrides=[*TINY, *skip]).repaired == 1
    # The repaired slice is air, which is black. No other image is.
    splits = [split for site in open_sites(tiny(*skip)) for split in site.splits.values()]
    assert sum(not image.any() for split in splits for image in split.images) == 1
    assert RunFolder(run).spec().dicom.repair_rsna


def test_with_several_labels_each_of_the_six_is_a_class(rsna):
    assignment = assign(tiny(*of(rsna), "data.task=multilabel"))
    assert assignment.classes == tuple(KINDS)
    expected = [{"any", "subdural"} if number % 4 == 0 else set() for number in range(60)]
    assert list(map(set, assignment.dataset.annotations)) == expected
    edit(rsna / LABELS, lambda text: text.replace("ID_03_epidural,0\n", ""))
    with pytest.raises(InputError, match="under six rows"):
        assign(tiny(*of(rsna), "data.task=multilabel"))
