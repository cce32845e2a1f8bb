"""A volume gives the same voxels however it was stored, or an error."""

import gzip
import itertools
import tracemalloc

import nibabel
import numpy as np
import pytest

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.dataset import Sample
from iff_fcu_app.data.decoding.decoder import Decoder
from iff_fcu_app.data.decoding.pixels import Unreadable
from tests.support.dicom_files import dicom, save
from tests.support.helpers import open_sites, tiny
from tests.support.shapes import drawn, write_study

SIDES = (12, 20, 14)
IMAGE, MASK, _ = drawn(2, SIDES)
AFFINE = np.array([[1.0, 0, 0, -5], [0, 2, 0, 7], [0, 0, 3, 30], [0, 0, 0, 1]])
ORIENTATIONS = [
    np.column_stack([order, signs])
    for order in itertools.permutations(range(3))
    for signs in ((1, 1, 1), (-1, 1, 1), (-1, -1, 1), (1, -1, -1))
]


def nifti(path, values, orientation=ORIENTATIONS[0], affine=AFFINE):
    nibabel.save(nibabel.Nifti1Image(values, affine).as_reoriented(orientation), path)
    return path


def settings(**more):
    return DataSettings().model_copy(
        update={"task": "segmentation", "volume_size": SIDES, "value_range": (0, 255)} | more
    )


def decode(image, mask=None, **more):
    return Decoder(settings(**more), ["a", "b"]).decode(Sample(image, mask))


def series(folder, slices=range(SIDES[2]), modality="MR"):
    """Writes IMAGE as axial slices, whose rows run to the patient's left and whose names are shuffled."""
    for z in slices:
        file = dicom(
            IMAGE[::-1, ::-1, z].T.astype(np.uint16),
            Modality=modality,
            RescaleIntercept=0,
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[-(-5 + 11), -(7 + 2 * 19), 30 + 3 * z],
            PixelSpacing=[2, 1],
            SeriesInstanceUID="1.2",
        )
        save(file, folder / f"{5 * z % 14}.dcm")
    return folder


def test_every_orientation_gives_the_same_voxels_and_gets_its_mask_back_in_its_own(tmp_path):
    assert set(np.unique(MASK)) == {0, 1, 2}
    for of_image, of_mask in zip(ORIENTATIONS, reversed(ORIENTATIONS), strict=True):
        image = nifti(tmp_path / "a.nii", IMAGE, of_image)
        found = decode(image, nifti(tmp_path / "b.nii", MASK, of_mask))
        assert np.array_equal(found.pixels[..., 0], IMAGE) and np.array_equal(found.target, MASK)

        certain = np.moveaxis(np.eye(3, dtype=np.float32)[MASK], -1, 0)
        written = nibabel.Nifti1Image.from_bytes(gzip.decompress(found.frame.as_nifti(certain, settings())))
        expected = nibabel.Nifti1Image(MASK, AFFINE).as_reoriented(of_image)
        assert np.array_equal(written.dataobj, expected.dataobj)
        assert np.allclose(written.affine, nibabel.load(image).affine)


@pytest.mark.parametrize("orientation", ORIENTATIONS[::7], ids=str)
def test_a_spacing_keeps_an_objects_volume_in_millilitres(tmp_path, orientation):
    files = nifti(tmp_path / "a.nii", IMAGE, orientation), nifti(tmp_path / "b.nii", MASK, orientation)
    found = decode(*files, spacing=(1, 1, 1), volume_size=(16, 48, 48))
    assert np.bincount(found.target.ravel())[1:].tolist() == (6 * np.bincount(MASK.ravel())[1:]).tolist()
    assert np.count_nonzero(found.pixels) == 6 * IMAGE.size
    with pytest.raises(Unreadable, match=r"needs a data.volume-size of \[12, 40, 42\]"):
        decode(*files, spacing=(1, 1, 1))


def test_a_dicom_series_is_the_same_volume_as_its_nifti_file(tmp_path):
    found = decode(series(tmp_path / "series"), nifti(tmp_path / "mask.nii.gz", MASK))
    assert np.array_equal(found.pixels[..., 0], IMAGE) and np.array_equal(found.target, MASK)


def test_a_given_range_holds_for_ct_in_dicom_too(tmp_path):
    assert np.array_equal(decode(series(tmp_path, modality="CT")).pixels[..., 0], IMAGE)


def test_a_mask_that_its_header_scales_and_an_object_of_one_voxel(tmp_path):
    mask = (MASK == 1).astype(float)
    mask[1, 18, 13] = 2
    nibabel.save(nibabel.Nifti1Image(mask, AFFINE, dtype=np.int16), tmp_path / "b.nii")
    found = decode(nifti(tmp_path / "a.nii", IMAGE), tmp_path / "b.nii", volume_size=(6, 10, 7))
    assert np.argwhere(found.target == 2).tolist() == [[0, 9, 6]] and np.any(found.target == 1)


def test_a_series_with_a_missing_slice_is_refused(tmp_path):
    with pytest.raises(Unreadable, match="unevenly spaced"):
        decode(series(tmp_path, [0, 1, 2, 4, 5, 6]))


@pytest.mark.parametrize(
    ("image", "mask", "affine", "message"),
    [
        (IMAGE, MASK[1:], AFFINE, r"b.nii: it has \[11, 20, 14\] voxels"),
        (IMAGE, MASK, np.eye(4), "b.nii: its header puts it up to"),
        (IMAGE, MASK + 2, AFFINE, r"b.nii: it has values \(3, 4\)"),
        (np.stack([IMAGE] * 2, 3), MASK, AFFINE, "set data.channels"),
        (np.where(MASK, np.nan, IMAGE), MASK, AFFINE, "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_volume_or_a_mask_that_does_not_fit_is_refused(tmp_path, image, mask, affine, message):
    with pytest.raises(Unreadable, match=message):
        decode(nifti(tmp_path / "a.nii", image), nifti(tmp_path / "b.nii", mask, affine=affine))


def test_a_truncated_file_is_refused(tmp_path):
    file = nifti(tmp_path / "a.nii.gz", IMAGE)
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(Unreadable, match="a damaged NIfTI file"):
        decode(file)


def test_memory_does_not_grow_with_the_number_of_volumes(tmp_path):
    def peak(count):
        study = write_study(tmp_path / str(count), "volumes", range(count))
        tracemalloc.start()
        sites = open_sites(tiny(*study, "data.volume-size=[32,48,32]", "sites.min-size=2"))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sum(len(split) for site in sites for split in site.splits.values()) == count
        return most

    open_sites(tiny(*write_study(tmp_path, "volumes")))  # which imports the libraries
    assert peak(120) - peak(60) < 0.3 * 60 * 2 * 32 * 48 * 32
