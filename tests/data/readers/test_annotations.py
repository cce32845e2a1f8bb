"""The readers of findings, masks, boxes and volumes."""

import json

import nibabel
import numpy as np
import pytest
from PIL import Image

from iff_fcu_app import api
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.preparation import prepare_sites
from tests.support.helpers import SAVED_AS, TINY, assign, edit, open_sites, quiet, tiny
from tests.support.shapes import CLASSES, COUNT, SIZE, drawn, write_study

FINDINGS = [tuple(block[0] for block in drawn(number)[2]) for number in range(COUNT)]
DRAWN_SITES = ("sites.split=iid", "sites.min-size=2")


def by_number(settings):
    dataset = assign(tiny(*settings)).dataset
    found = {int(path.name.partition(".")[0]): each for path, each in dataset.samples(range(COUNT))}
    return [found[number] for number in range(COUNT)]


@pytest.mark.parametrize("variant", SAVED_AS)
def test_findings_and_masks_as_spreadsheets_save_them(tmp_path, variant):
    findings, masks = write_study(tmp_path, "multilabel"), write_study(tmp_path, "segmentation")
    edit(tmp_path / "labels.csv", SAVED_AS[variant])
    assert by_number(findings) == FINDINGS
    assert by_number(masks) == [tmp_path / f"{number}-truth.png" for number in range(COUNT)]


def test_findings_in_any_order_and_an_empty_cell_only_with_its_meaning(tmp_path):
    settings = write_study(tmp_path, "multilabel")
    edit(tmp_path / "labels.csv", lambda text: text.replace("bright|dark", "dark | bright|dark"))
    assert by_number(settings) == FINDINGS
    edit(tmp_path / "labels.csv", lambda text: text.replace("No Finding", ""))
    with pytest.raises(InputError, match="could mean no finding or no reading"):
        by_number(settings)
    assert by_number([*settings, 'data.label-map={"" = "No Finding"}']) == FINDINGS


def test_a_column_for_each_finding_as_in_chexpert(tmp_path):
    settings = [*write_study(tmp_path, "multilabel"), *DRAWN_SITES, "data.class-columns=[bright,dark]"]
    rows = [
        f"{number}.png,{float('bright' in each)},{'-1.0' if 'dark' in each else ''}"
        for number, each in enumerate(FINDINGS)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,bright,dark", *rows]))
    with pytest.raises(InputError, match="have neither 0 nor 1 for the class dark"):
        by_number(settings)
    assert by_number([*settings, 'data.label-map={"-1" = "1", "" = "0"}']) == FINDINGS


def write_voc(root):
    for folder in ("JPEGImages", "Annotations"):
        (root / folder).mkdir(parents=True)
    for number in range(COUNT):
        image, _, blocks = drawn(number)
        Image.fromarray(image).save(root / f"JPEGImages/{number}.png")
        objects = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{start[1] + 1}</xmin><ymin>{start[0] + 1}</ymin>"
            f"<xmax>{end[1]}</xmax><ymax>{end[0]}</ymax></bndbox></object>"
            for name, start, end in blocks
        )
        size = "<size><width>{}</width><height>{}</height></size>".format(*SIZE)
        (root / f"Annotations/{number}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    return [*TINY, *DRAWN_SITES, "data.task=detection", "data.format=voc", f"data.path={root}"]


def test_voc_and_coco_give_the_boxes_that_were_drawn_and_keep_an_image_with_none(tmp_path):
    expected = [
        tuple((name, *start[::-1], *end[::-1]) for name, start, end in drawn(number)[2])
        for number in range(COUNT)
    ]
    assert () in expected
    for settings in (write_voc(tmp_path / "voc"), write_study(tmp_path / "coco", "detection")):
        assert [each.boxes for each in by_number(settings)] == expected


def test_a_box_of_zero_size_is_left_out_with_a_warning_that_names_its_file(tmp_path):
    settings = write_voc(tmp_path)
    before = by_number(settings)
    edges = "".join(f"<{edge}>5</{edge}>" for edge in ("xmin", "ymin", "xmax", "ymax"))
    dot = f"<object><name>dark</name><bndbox>{edges}</bndbox></object>"
    edit(tmp_path / "Annotations/7.xml", lambda text: text.replace("</size>", f"</size>{dot}"))
    assert by_number(settings) == before
    (warning,) = api.inspect(overrides=settings, progress=False).warnings
    assert "no width or no height" in warning and "Annotations/7.xml" in warning


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</annotation>", "", "0.xml is not Pascal VOC"),
        ("<xmin>", "<xmin>x", "0.xml is not Pascal VOC"),
        ("<xmin>", "<xmin>99", "0.xml has a box with no class, or with edges in the wrong order"),
        ("<width>40", "<width>80", "0.png.*it has 40 by 24 pixels, but its boxes were drawn on 80 by 24"),
    ],
)
def test_a_faulty_voc_file_is_named(tmp_path, old, new, message):
    settings = write_voc(tmp_path)
    edit(tmp_path / "Annotations/0.xml", lambda text: text.replace(old, new))
    with pytest.raises(InputError, match=message):
        prepare_sites(tiny(*settings).data, tiny(*settings).sites, None, quiet)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.pop("categories"), "not in the format of COCO. At categories"),
        (lambda file: file["annotations"][3].update(bbox=[1, 2]), "At annotations.3.bbox"),
        (lambda file: file["annotations"][3].update(image_id=999), "that is not listed: 3"),
        (lambda file: file["annotations"][0].update(bbox=[50, 2, 3, 3]), "lies outside its 40 by 24 pixels"),
        (lambda file: file["images"][3].update(id=0), "the same id"),
    ],
)
def test_a_faulty_coco_file_is_explained(tmp_path, change, message):
    settings = write_study(tmp_path, "detection")
    change(file := json.loads((tmp_path / "labels.json").read_text()))
    (tmp_path / "labels.json").write_text(json.dumps(file))
    with pytest.raises(InputError, match=message):
        prepare_sites(tiny(*settings).data, tiny(*settings).sites, None, quiet)


def test_the_decathlon_names_its_classes_in_the_order_of_their_values(tmp_path):
    write_study(tmp_path, "volumes")
    cases = [{"image": f"./{n}.nii.gz", "label": f"./{n}-truth.nii.gz"} for n in range(COUNT)]
    description = {"labels": {"0": "background", "2": "a", "1": "b"}, "training": cases, "test": ["./x"]}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    data = ("data.task=segmentation", "data.format=decathlon", f"data.path={tmp_path}", *DRAWN_SITES)
    sites = open_sites(tiny(*data, "data.volume-size=[12,20,14]"))
    assert sites[0].classes == ("b", "a")
    read = {mask.tobytes() for site in sites for split in site.splits.values() for mask in split.targets}
    stored = (nibabel.load(tmp_path / case["label"]).dataobj for case in cases)
    assert read == {np.asarray(mask)[::-1].tobytes() for mask in stored}  # the files run to the left


def medmnist(path, images, labels):
    arrays = {"images": images, "labels": labels}
    parts = {"train": slice(36), "val": slice(36, 45), "test": slice(45, None)}
    np.savez(
        path,
        **{f"{name}_{kind}": each[rows] for name, rows in parts.items() for kind, each in arrays.items()},
    )
    return ("data.format=medmnist", f"data.path={path}", *DRAWN_SITES)


def test_medmnists_volumes_and_its_findings(tmp_path):
    volumes = np.array([drawn(number, (12, 12, 12))[0] for number in range(COUNT)])
    data = medmnist(tmp_path / "3d.npz", volumes, np.arange(COUNT)[:, None] % 2)
    with pytest.raises(InputError, match=r"Set data.volume-size, as in \[12, 12, 12\]"):
        assign(tiny(*data))
    sites = open_sites(tiny(*data, "data.volume-size=[12,12,12]"))
    read = {volume.tobytes() for site in sites for volume in site.train.images}
    assert read == {volume.tobytes() for volume in volumes[:36]}

    marks = np.uint8([[name in each for name in CLASSES] for each in FINDINGS])
    data = medmnist(tmp_path / "chest.npz", volumes[:, 0], marks)
    with pytest.raises(InputError, match=r"Set data\.task=multilabel"):
        assign(tiny(*data))
    found = assign(tiny(*data, "data.task=multilabel")).dataset.annotations
    assert found == [tuple(str(CLASSES.index(name)) for name in each) for each in FINDINGS]
