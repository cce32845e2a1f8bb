"""The cache, `inspect`, and sites that the data names."""

import csv
import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.preparation import prepare
from tests.support import plain
from tests.support.dicom_files import dicom, save
from tests.support.helpers import (
    CLINICS,
    TINY,
    assign,
    do,
    edit,
    flags,
    noise,
    of_clinic,
    open_sites,
    quiet,
    tiny,
    with_rows,
)

GRAZ, MARY, ZURICH = CLINICS


def decoded(settings):
    """How many images a preparation decodes, once its cache is seen to hold the files' pixels."""
    counts, assignment = [0], assign(settings)
    sites = prepare(assignment, lambda task, done, total: counts.append(done)).sites
    size = (settings.data.image_size,) * 2
    for name, rows in assignment.rows.items():
        files = (assignment.dataset.sources[row] for row in rows)
        cached = np.concatenate([split.images for split in sites.open(name).splits.values()])
        np.testing.assert_array_equal(cached, [Image.open(f).resize(size, Image.BILINEAR) for f in files])
    return counts[-1]


def test_only_what_has_changed_is_decoded_again(clinic):
    settings, image = tiny(*of_clinic(clinic)), clinic.parent / "images" / "07.png"
    assert [decoded(settings), decoded(settings)] == [90, 0]
    before = image.stat()
    noise(image, 1000)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert decoded(settings) == 1
    assert decoded(tiny(*of_clinic(clinic), "data.image-size=9")) == 90
    assert decoded(tiny(*of_clinic(clinic), "data.window-level=9")) == 90


def test_a_later_job_finds_the_cache_that_training_filled(clinic, tmp_path):
    do("train", tmp_path / "run", *of_clinic(clinic))
    assert decoded(RunFolder(tmp_path / "run").manifest().settings) == 0


def test_an_interrupted_preparation_goes_on_where_it_stopped(clinic):
    def interrupt(task, done, total):
        if done > 40:
            raise KeyboardInterrupt

    settings = tiny(*of_clinic(clinic))
    with pytest.raises(KeyboardInterrupt):
        prepare(assign(settings), interrupt)
    assert 0 < decoded(settings) < 50


@pytest.mark.parametrize("name", ["index", "images.u8"])
def test_a_cache_file_that_was_cut_is_mended(clinic, name):
    settings = tiny(*of_clinic(clinic))
    entry = prepare(assign(settings), quiet).sites.entries[GRAZ]
    file = api.inspect(overrides=[*TINY, *of_clinic(clinic)]).cache / entry / name
    file.write_bytes(file.read_bytes()[:-10])
    assert decoded(settings) == 1


def test_inspect_shows_sites_by_classes_and_the_cache(command, clinic, monkeypatch, tmp_path):
    monkeypatch.setenv("IFF_FCU_CACHE", str(tmp_path / "cache"))
    status, out, _ = command("inspect", "--json", *flags(*of_clinic(clinic)))
    found = json.loads(out)
    assert (status, found["images"], found["refusal"]) == (0, 90, None)
    assert [(s["name"], s["groups"], s["classes"]["benign"]) for s in found["sites"]] == [
        (GRAZ, 15, 16),
        (MARY, 15, 14),
        (ZURICH, 15, 16),
    ]
    assert found["cache_bytes"] == sum(file.stat().st_size for file in tmp_path.glob("cache/*/*"))
    page = command("inspect", *flags(*of_clinic(clinic)))[1]
    assert [MARY, "14", "16"] in [line.strip().rsplit(None, 2) for line in page.splitlines()]


def test_every_bad_file_is_named_before_any_work(command, clinic, tmp_path):
    cut, text, gone = (clinic.parent / "images" / f"{number:02}.png" for number in (3, 40, 80))
    cut.write_bytes(cut.read_bytes()[:-100])
    text.write_text("<html>")
    gone.unlink()
    status, out, _ = command("inspect", "--json", *flags(*of_clinic(clinic)))
    assert status == 2
    assert [(u["path"], u["line"]) for u in json.loads(out)["unreadable"]] == [
        (str(cut), 5),
        (str(text), 42),
        (str(gone), 82),
    ]
    status, _, err = command("run", *flags(*of_clinic(clinic)))
    assert status == 2 and all(str(file) in err for file in (cut, text, gone))
    assert not (tmp_path / "runs").exists()


def test_copies_are_reported_and_a_request_warns_of_them(command, clinic, tmp_path, caplog):
    assignment = assign(tiny(*of_clinic(clinic)))
    training, test = (assignment.dataset.sources[row] for row in assignment.rows[MARY][[0, -1]])
    shutil.copy(training, test)
    first, second = (assignment.dataset.sources[assignment.rows[site][0]] for site in (GRAZ, ZURICH))
    Image.open(first).save(second, compress_level=0)

    found = api.inspect(overrides=[*TINY, *of_clinic(clinic)])
    assert [[place.path for place in same] for same in found.copies_across_sites] == [
        [str(first), str(second)]
    ]
    assert [[place.split for place in same] for same in found.copies_across_splits] == [["train", "test"]]
    do("run", tmp_path / "run", *of_clinic(clinic))
    assert f"other sites have copies of {GRAZ}'s images (1 at {ZURICH})" in caplog.text
    assert f"were at {ZURICH}." in command("status", tmp_path / "run")[1]


def test_a_named_site_leaves_and_its_rows_may_then_be_deleted(clinic, tmp_path):
    run = tmp_path / "run"
    do("run", run, *of_clinic(clinic), f"unlearn.site={MARY}")
    edit(clinic, with_rows(lambda rows: [row for row in rows if MARY not in row]))
    with pytest.raises(InputError, match=r"Unknown site 'graz'. Did you mean 'Graz'"):
        api.unlearn(run, site="graz")
    do("unlearn", run, *of_clinic(clinic))
    assert [(site.name, site.removed) for site in api.status(run).sites] == [
        (GRAZ, True),
        (MARY, True),
        (ZURICH, False),
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda table: noise(table.parent / "images" / "04.png", 1000),
        lambda table: edit(table, lambda text: text.replace("04.png,benign", "04.png,malignant")),
        lambda table: edit(table, with_rows(lambda rows: rows[:4] + rows[5:])),
    ],
    ids=["an image", "a label", "a row"],
)
def test_changed_data_is_noticed_and_accepted_only_on_record(clinic, tmp_path, change):
    run = tmp_path / "run"
    do("train", run, *of_clinic(clinic))
    change(clinic)
    with pytest.raises(InputError, match=f"images or labels of {ZURICH} are not .*accept-changed-data"):
        api.unlearn(run, site=GRAZ)
    do("unlearn", run, *of_clinic(clinic), "unlearn.accept-changed-data=true")
    assert api.status(run).requests[0].changed == [ZURICH]


def test_a_site_that_lacks_a_class_keeps_the_class_order(clinic, tmp_path):
    edit(clinic, lambda text: text.replace(f"benign,{GRAZ}", f"malignant,{GRAZ}"))
    do("run", tmp_path / "run", *of_clinic(clinic))
    evaluation = json.loads((tmp_path / "run/origin/result.json").read_text())["evaluation"]
    assert np.sum(list(evaluation[GRAZ].values()), axis=(0, 2)).tolist() == [0, 30]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["sites.split=column"], "digits format names no sites"), (["data.format=table"], "needs data.path")],
)
def test_settings_that_do_not_suit_the_data(overrides, message):
    with pytest.raises(InputError, match=message):
        api.inspect(overrides=overrides)


def test_a_prediction_sees_what_training_saw(command, tmp_path):
    random, root, run = np.random.default_rng(0), tmp_path / "images", tmp_path / "run"
    for number in range(40):
        path = (
            root / ("=A1", "well")[number % 2] / f"{number}.{('jpg', 'png', 'tif', 'dcm', 'dcm')[number % 5]}"
        )
        values = random.integers(900, 1300, (10 + number, 20), dtype=np.uint16)
        save(dicom(values), path) if path.suffix == ".dcm" else noise(path, number)
    overrides = ("data.format=folder", f"data.path={root}", "data.window-width=300", "sites.min-size=2")
    do("train", run, *overrides)
    assignment, sites = assign(tiny(*overrides)), open_sites(tiny(*overrides))
    files = [assignment.dataset.sources[row] for rows in assignment.rows.values() for row in rows]
    cached = np.concatenate([split.images for site in sites for split in site.splits.values()])
    header, *rows = csv.reader(io.StringIO(command("predict", run, *files)[1]))
    expected = plain.load(run).eval()(plain.normalise(run, cached)).softmax(1).detach()
    np.testing.assert_allclose(np.float64([row[2:] for row in rows]), expected, atol=2e-6)
    assert header[2:] == ["'=A1", "well"]
