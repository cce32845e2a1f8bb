"""Stacks the slices in a folder of DICOM files into one volume, by their places in the patient."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Floats
from iff_fcu_app.core.config import DicomRules
from iff_fcu_app.data.decoding import dicom
from iff_fcu_app.data.decoding.images import read_file
from iff_fcu_app.data.decoding.pixels import Trait, Unreadable, check_voxels
from iff_fcu_app.data.files import slices_in

GEOMETRY = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
UNEVEN = 0.1  # how far a slice may lie from its place in an even stack, as a share of the step


def read_series(folder: Path, rules: DicomRules) -> tuple[NDArray[Any], Floats, Trait]:
    """Return the values of the series in `folder` with one channel, its affine in RAS, and its traits.

    Raises:
        Unreadable: A slice is unreadable or missing, or the files are not one even stack.
    """
    slices, geometries, series, traits = [], [], set(), Trait(0)
    for path in slices_in(folder):
        try:
            file, values, own_traits = dicom.values_of(read_file(path), rules)
            geometry = np.array([number for name in GEOMETRY for number in file.get(name) or ()], float)
            if len(geometry) != 11:
                raise Unreadable(f"it lacks one of {', '.join(GEOMETRY)}")
        except Unreadable as fault:
            raise Unreadable(f"its slice {path.name}: {fault}") from None
        slices.append(values.astype(np.float32))
        geometries.append(geometry)
        series.add((file.get("SeriesInstanceUID"), values.shape))
        traits |= own_traits
        check_voxels(len(slices) * values.size)
    if len(slices) < 2:
        raise Unreadable("a folder with under two DICOM slices; name the one that holds the series")
    positions, directions, spacings = np.split(np.array(geometries), [3, 9], axis=1)
    if len(series) > 1 or np.ptp(directions, axis=0).max() > 1e-3 or np.ptp(spacings, axis=0).max() > 1e-3:
        raise Unreadable("a folder with several series, or with a localiser; give each series its own")

    along_row, along_column = directions[0, :3], directions[0, 3:]
    order = np.argsort(positions @ np.cross(along_row, along_column))
    positions = positions[order]
    step = (positions[-1] - positions[0]) / (len(slices) - 1)
    even = positions[0] + step * np.arange(len(slices))[:, None]
    if not np.abs(positions - even).max() < UNEVEN * np.linalg.norm(step):
        raise Unreadable(
            "its slices are unevenly spaced; restore those that are missing, or remove doubled ones"
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [along_column * spacings[0, 0], along_row * spacings[0, 1], step, positions[0]]
    )
    affine[:2] *= -1  # DICOM's axes run to the left and the back
    return np.stack([slices[number] for number in order], axis=2)[..., None], affine, traits
