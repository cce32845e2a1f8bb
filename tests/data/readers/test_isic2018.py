import numpy as np
import pytest

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.partition import partition
from iff_fcu_app.data.readers import isic2018
from iff_fcu_app.data.readers.isic2018 import IMAGES, TRUTH
from tests.support.helpers import ISIC, SAVED_AS, assign, edit, needs_isic, quiet, tiny


def read(root):
    return isic2018.read(DataSettings(format="isic2018", path=str(root)), False, quiet)


def truth(root):
    return root / TRUTH / f"{TRUTH}.csv"


@pytest.mark.parametrize("variant", SAVED_AS)
def test_tables_as_spreadsheets_save_them(isic, variant):
    for file in (truth(isic), isic / "HAM10000_metadata.csv"):
        edit(file, SAVED_AS[variant])
    dataset = read(isic)
    assert [source.name for source in dataset.sources] == [f"ISIC_{number:07}.jpg" for number in range(90)]
    assert dataset.labels.codes.tolist() == [number // 2 % 7 for number in range(90)]
    assert dataset.groups.tolist() == [number // 2 for number in range(90)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + "ISIC_0000000,0,1,0,0,0,0,0\n", r"2 \(ISIC_0000000\), 92 \(ISIC_0000000\)"),
        (lambda text: text + "ISIC_9,,,,,,,\n", r"92 \(ISIC_9\)"),
        (lambda text: text + "ISIC_9,1,1,0,0,0,0,0\n", r"92 \(ISIC_9\)"),
        (lambda text: text + "ISIC_9,1,0,0,0,0,0,0\n", "no lesion_id for ISIC_9"),
        (lambda text: text + ",1,0,0,0,0,0,0\n", "name no image"),
        (lambda text: text.replace("VASC", "SCC"), "needs a header"),
        (lambda text: text.splitlines()[0], "no rows"),
    ],
)
def test_bad_rows_are_named(isic, change, message):
    edit(truth(isic), change)
    with pytest.raises(InputError, match=message):
        read(isic)


def test_missing_metadata_and_unlabelled_images_are_told(isic):
    (isic / "HAM10000_metadata.csv").unlink()
    for name in ("extra.JPG", "._ISIC_0000001.jpg", "LICENSE.txt"):
        (isic / IMAGES / name).touch()
    dataset = read(isic)
    assert dataset.groups is None and len(dataset.sources) == 90
    notes = assign(tiny("data.format=isic2018", f"data.path={isic}", "sites.split=iid")).notes()
    assert notes[0].endswith(": extra.") and "split is by image" in notes[-1]


@needs_isic
def test_the_real_set_has_its_published_counts_and_keeps_its_partition():
    settings = load_settings("isic2018-cpu", [f"data.path={ISIC}", "sites.public-share=0"])
    dataset = read(ISIC)
    assert np.bincount(dataset.labels.codes).tolist() == [1113, 6705, 514, 327, 1099, 115, 142]
    site_of, split_of = partition(dataset, settings.data, settings.sites)
    assert len(set(zip(dataset.groups, site_of, split_of, strict=True))) == 7470
    # Stored runs find their sites by this draw, so it must never change.
    assert np.bincount(site_of).tolist() == [1118, 1504, 4587, 1066, 1740]
    assignment = assign(settings.changed("sites", public_share=0.1))
    assert [len(rows) for rows in (*assignment.rows.values(), assignment.public)] == [
        1003,
        1353,
        4122,
        962,
        1574,
        1001,
    ]


@needs_isic
def test_the_real_set_has_four_sites_of_its_own():
    assignment = assign(load_settings("isic2018-cpu", [f"data.path={ISIC}", "sites.split=column"]))
    sizes = {name: len(rows) for name, rows in assignment.rows.items()}
    assert sizes == {"rosendahl": 2259, "vidir_modern": 3363, "vidir_molemax": 3954, "vienna_dias": 439}
