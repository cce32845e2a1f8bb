import numpy as np
import pytest

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.readers import folder
from tests.support.dicom_files import dicom, save
from tests.support.helpers import noise, quiet


def read(root, *names):
    for name in names:
        noise(root / name, 0)
    return folder.read(DataSettings(format="folder", path=str(root)), False, quiet)


def listing(dataset):
    labels = (dataset.labels.names[code] for code in dataset.labels.codes)
    return [(source.name, label) for source, label in zip(dataset.sources, labels, strict=True)]


def test_hidden_files_make_no_class_and_any_case_or_depth_counts(tmp_path):
    save(dicom(np.zeros((2, 2), np.uint16)), tmp_path / "sick" / "IM0001")
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "sick" / "loop").symlink_to(tmp_path)
    hidden = ("well/._a.jpg", ".ipynb_checkpoints/a.jpg", "well/.ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg")
    dataset = read(tmp_path, "well/a.JPG", "sick/2024/b.tiff", *hidden)
    assert listing(dataset) == [("b.tiff", "sick"), ("IM0001", "sick"), ("a.JPG", "well")]
    assert dataset.notes == () and dataset.splits is None


def test_what_is_left_out_is_named(tmp_path):
    loose, other, empty = read(tmp_path, "a/1.png", "b/2.png", "loose.png", "c/3.gif").notes
    assert loose.endswith("/loose.png.") and other.endswith("/c/3.gif.") and empty.endswith("/c.")


def test_split_folders_are_splits(tmp_path):
    dataset = read(tmp_path, "Test/b/1.png", "train/a/2.png", "train/b/3.png", "val/a/4.png")
    assert listing(dataset) == [("1.png", "b"), ("2.png", "a"), ("3.png", "b"), ("4.png", "a")]
    assert dataset.splits.tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png"], "no class folder"),
        (["train/a/1.png", "a/2.png"], r"named as splits \(train\) beside others \(a\)"),
        (["train/a/1.png", "test/A/2.png"], "differ only in case"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, *names)
