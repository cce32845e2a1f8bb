"""Turns NIfTI files, DICOM series and arrays into 8-bit volumes of one size and one orientation.

The axes run to the patient's right, front and top (RAS), whatever the order in which a file stores them.
"""

import gzip
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, voxel_sizes
from numpy.typing import NDArray
from scipy import ndimage

from iff_fcu_app.core.arrays import Floats
from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.dataset import EmbeddedImage, Source
from iff_fcu_app.data.decoding.images import FLAT_LEVELS, content_digest
from iff_fcu_app.data.decoding.masks import likeliest, stored_values
from iff_fcu_app.data.decoding.pixels import Decoded, Trait, Unreadable, check_voxels, grey_levels, min_max
from iff_fcu_app.data.files import is_nifti

PERCENTILES = (0.5, 99.5)  # of the voxels that are not 0. They become black and white


@dataclass(frozen=True)
class Frame:
    """Where a volume lies in the patient, and how the model's voxels lie in that volume.

    Attributes:
        affine: Leads from the file's voxels to millimetres.
        stored_shape: The sides in the file's order.
        sides: The model's sides.
        spacing: The sides of the model's voxels, or None if the volume is stretched.
    """

    affine: Floats
    stored_shape: tuple[int, ...]
    sides: tuple[int, ...]
    spacing: tuple[float, ...] | None

    def check_fits(self) -> None:
        """Raise Unreadable if the model's voxels would cut off a part of the volume."""
        needed = np.round(self._shape / self._scale).astype(int)
        if np.any(needed > self.sides):
            raise Unreadable(
                f"at data.spacing it needs a data.volume-size of {needed.tolist()}; raise one of the two"
            )

    def resized(self, values: NDArray[Any], order: int) -> NDArray[Any]:
        """Return the upright `values` on the model's voxels: the nearest at `order` 0, or interpolated."""
        if order:  # each new voxel stands for all that it covers
            values = ndimage.gaussian_filter(values, np.maximum(self._scale - 1, 0) / 2, output=np.float32)
        resized = ndimage.affine_transform(
            values, self._scale, self._offset, self.sides, order=order, mode="nearest"
        )
        for axis, side in enumerate(self.sides):  # what lies beyond the volume is black, or background
            places = self._offset[axis] + self._scale[axis] * np.arange(side)
            np.moveaxis(resized, axis, 0)[(places < -0.5) | (places > self._shape[axis] - 0.5)] = 0
        return np.asarray(resized)

    def place_of(self, voxel: NDArray[Any]) -> Floats:
        """Return where a `voxel` of the upright volume lies among the model's voxels."""
        return np.asarray((voxel - self._offset) / self._scale)

    def mask_in(self, path: Path) -> NDArray[Any]:
        """Return the upright values of the NIfTI mask at `path`, which must have this volume's voxels."""
        values, affine = _read_nifti(path)
        if values.shape[3] > 1:
            raise Unreadable("it has several channels; save one volume with a value for each class")
        shape, corners = _upright(affine, values.shape[:3])
        if not np.array_equal(shape, self._shape):
            raise Unreadable(
                f"it has {shape.tolist()} voxels, and the image {self._shape.tolist()}; resample it"
            )
        distance = np.abs(corners - _upright(self.affine, self.stored_shape)[1]).max()
        if distance > voxel_sizes(self.affine).min() / 2:
            raise Unreadable(
                f"its header puts it up to {distance:.1f} mm from the image; resample it or, if its voxels "
                "are in the image's order, give it the image's header"
            )
        whole = np.rint(values)  # a header's scale leaves whole numbers slightly off
        return upright(np.where(np.abs(values - whole) < 0.01, whole, values)[..., 0], affine)

    def as_nifti(self, probabilities: NDArray[np.float32], data: DataSettings) -> bytes:
        """Return a .nii.gz file with the likeliest class of each voxel, laid out as the volume's file is.

        `probabilities` has a map for the background and for each class, and `data` the classes' values.
        """
        scale, offset, shape = 1 / self._scale, -self._offset / self._scale, tuple(self._shape)
        maps = (
            ndimage.affine_transform(each, scale, offset, shape, order=1, mode="nearest")
            for each in probabilities
        )
        mask = likeliest(maps, stored_values(data, len(probabilities) - 1))
        back = orientations.ornt_transform(
            orientations.axcodes2ornt("RAS"), nibabel.io_orientation(self.affine)
        )
        file = nibabel.Nifti1Image(nibabel.apply_orientation(mask, back), self.affine)
        file.header.set_xyzt_units("mm")
        return gzip.compress(file.to_bytes(), mtime=0)

    @property
    def _shape(self) -> NDArray[np.int64]:
        return _upright(self.affine, self.stored_shape)[0]

    @property
    def _scale(self) -> Floats:
        """The sides of one of the model's voxels, in the volume's voxels."""
        if self.spacing is None:
            return self._shape / self.sides
        order = np.argsort(nibabel.io_orientation(self.affine)[:, 0])
        return np.asarray(np.round(self.spacing / voxel_sizes(self.affine)[order], 4))

    @property
    def _offset(self) -> Floats:
        """The place of the model's first voxel. The margin is whole, so equal spacings blur nothing."""
        margin = np.floor((self.sides - self._shape / self._scale) / 2 + 1e-6).clip(0)
        return np.asarray((0.5 - margin) * self._scale - 0.5)


def decode(source: Source, data: DataSettings) -> Decoded:
    """Decode the volume in `source`, by the settings `data`.

    Raises:
        Unreadable: The volume is missing, damaged or too large, or does not suit the settings.
    """
    assert data.volume_size
    content, traits = content_digest(source), Trait(0)
    if isinstance(source, EmbeddedImage):
        values, affine = np.array(source.open_array()[source.row])[..., None], np.eye(4)
    elif source.is_dir():
        from iff_fcu_app.data.decoding.dicom_series import read_series

        values, affine, traits = read_series(source, data.dicom)
    else:
        values, affine = _read_nifti(source)
    if values.shape[3] != data.channels:
        raise Unreadable(f"it has {values.shape[3]} channels; set data.channels, which is {data.channels}")
    frame = Frame(affine, values.shape[:3], data.volume_size, data.spacing)
    frame.check_fits()

    values = np.ascontiguousarray(upright(values, affine), np.float32)
    picture = hashlib.sha256(repr(values.shape).encode())
    picture.update(values.data)
    channels = []
    for channel in np.moveaxis(values, 3, 0):
        is_8_bit = isinstance(source, EmbeddedImage)
        levels = channel if is_8_bit else _levels(channel, data, Trait.CT in traits)
        channels.append(np.rint(frame.resized(levels, order=1)).astype(np.uint8))
        if np.ptp(levels) < FLAT_LEVELS:
            traits |= Trait.FLAT
    return Decoded(np.stack(channels, 3), content, picture.digest() if values.any() else b"", traits, frame)


def upright(values: NDArray[Any], affine: Floats) -> NDArray[Any]:
    """Return the `values` of a file with this `affine`, with their axes in the order and the sense of RAS."""
    return np.asarray(nibabel.apply_orientation(values, nibabel.io_orientation(affine)))


def _upright(affine: Floats, shape: tuple[int, ...]) -> tuple[NDArray[np.int64], Floats]:
    """Return the upright sides of a file with this `affine` and `shape`, and four corners' millimetres."""
    orientation = nibabel.io_orientation(affine)
    sides = np.array(shape)[np.argsort(orientation[:, 0])]
    corners = np.vstack([np.zeros(3), np.diag(sides - 1)])
    return sides, apply_affine(affine @ orientations.inv_ornt_aff(orientation, shape), corners)


def _levels(values: NDArray[np.float32], data: DataSettings, is_ct: bool) -> NDArray[np.uint8]:
    """Return one channel's `values` as grey levels."""
    if not isinstance(data.value_range, str):  # for DICOM too, so that a scan looks alike in both formats
        return grey_levels(values, *data.value_range)
    if is_ct:
        half = data.window_width / 2
        return grey_levels(values, data.window_level - half, data.window_level + half)
    if data.value_range == "full" and values.any():
        # Many volumes are mostly a background of 0, which must stay darker than the tissue.
        black, white = np.percentile(values[values != 0], PERCENTILES)
        if black < white:
            return grey_levels(values, black, white)
    return min_max(values)


def _read_nifti(path: Path) -> tuple[NDArray[Any], Floats]:
    """Return the values in the NIfTI file at `path`, with an axis of channels, and its affine in mm."""
    if not is_nifti(path):
        raise Unreadable("not a volume; give a .nii or .nii.gz file, or the folder of a DICOM series")
    try:
        file: Any = nibabel.load(path, mmap=False)
        shape = file.shape
        if len(shape) < 3 or math.prod(shape[3:]) != max(shape[3:], default=1):
            raise Unreadable(f"it has the shape {shape}, and not three axes with or without channels")
        check_voxels(math.prod(shape))
        values = file.get_fdata(dtype=np.float32).reshape(*shape[:3], -1)
        millimetres = {"meter": 1000, "micron": 0.001}.get(file.header.get_xyzt_units()[0], 1)
        affine = np.diag([millimetres] * 3 + [1]) @ file.affine
        if np.isnan(nibabel.io_orientation(affine)).any():
            raise Unreadable("its header gives it no orientation; export it again")
    except Unreadable:
        raise
    except FileNotFoundError:
        raise Unreadable("No such file or directory") from None
    except Exception:  # nibabel raises many kinds for damaged files
        raise Unreadable("a damaged NIfTI file; export it again") from None
    if not np.isfinite(values).all():
        raise Unreadable("it has NaN or infinite voxels")
    return values, affine
