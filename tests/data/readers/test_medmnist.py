import numpy as np
import pytest

from iff_fcu_app.core.errors import InputError
from tests.support.helpers import open_sites, tiny


def arrays(*shape):
    random = np.random.default_rng(0)
    return {
        name: array
        for part, count in (("train", 60), ("val", 9), ("test", 12))
        for name, array in (
            (f"{part}_images", random.integers(0, 256, (count, *shape), dtype=np.uint8)),
            (f"{part}_labels", random.integers(0, 3, (count, 1), dtype=np.uint8)),
        )
    }


def sites(path):
    return open_sites(tiny("data.format=medmnist", f"data.path={path}", "sites.split=iid"))


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 3)])
def test_every_image_keeps_its_label_and_its_official_split(tmp_path, shape):
    np.savez_compressed(tmp_path / "a.npz", **(official := arrays(*shape)))
    opened = sites(tmp_path / "a.npz")
    for part, split in (("train", "train"), ("val", "validation"), ("test", "test")):
        given = zip(official[f"{part}_images"], official[f"{part}_labels"][:, 0], strict=True)
        found = [
            ((image if len(shape) == 3 else image[..., 0]).tobytes(), label)
            for site in opened
            for image, label in zip(site.splits[split].images, site.splits[split].labels, strict=True)
        ]
        assert sorted(found) == sorted((image.tobytes(), label) for image, label in given)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (arrays(8, 8, 8), "holds 3D volumes"),
        (arrays(8, 8) | {"train_labels": np.zeros((60, 14), np.uint8)}, "task=multilabel"),
        (arrays(8, 8) | {"val_labels": np.array([None] * 9)}, "not whole numbers"),
        (arrays(8, 8) | {"val_labels": np.full(9, -1)}, "between 0 and 999"),
        ({"images": np.zeros(1)}, "no array 'train_images'"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(InputError, match=message):
        sites(tmp_path / "a.npz")


def test_a_broken_download_is_named(tmp_path):
    np.savez(file := tmp_path / "a.npz", **arrays(8, 8))
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(InputError, match="Download it again"):
        sites(file)
