"""Turns a DICOM file into an 8-bit picture. docs/data.md gives the rules."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.errors import InvalidDicomError
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi, get_decoder, pixel_array

from iff_fcu_app.core.config import DicomRules
from iff_fcu_app.data.decoding import dicom_codecs
from iff_fcu_app.data.decoding.pixels import Unreadable, check_size, grey_levels, min_max

dicom_codecs.register()


def picture(content: bytes, rules: DicomRules) -> tuple[NDArray[np.uint8], bool]:
    """Return the picture in a DICOM file, and whether it needed the repair for RSNA's slices.

    Args:
        content: The file's bytes.
        rules: How the file's values become grey levels.

    Raises:
        Unreadable: The file is damaged, or does not hold exactly one picture that can be decoded.
    """
    try:
        file = pydicom.dcmread(io.BytesIO(content))
        stored = _stored_values(file)
        if file.PhotometricInterpretation == "PALETTE COLOR":
            colours = apply_color_lut(stored, file)[..., :3]
            return grey_levels(colours, 0, np.iinfo(colours.dtype).max), False
        if stored.ndim == 3:  # pydicom has made it RGB
            return grey_levels(stored, 0, 2**file.BitsStored - 1), False
        return _grey_picture(stored, file, rules)
    except Unreadable:
        raise
    except InvalidDicomError:
        raise Unreadable("not a DICOM file, or one without its preamble; export it again") from None
    except Exception as error:  # pydicom raises many kinds for damaged files
        raise Unreadable(f"damaged DICOM ({' '.join(str(error).split())[:200]})") from None


def patient_id(path: Path) -> str:
    """Return the PatientID of the file at `path`, or an empty text if it has none or cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["PatientID"])
            return str(header.get("PatientID") or "")
    except Exception:
        return ""


def _stored_values(file: pydicom.Dataset) -> NDArray[Any]:
    """Return the file's single frame as it is stored, before any rescale or window."""
    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise Unreadable("a DICOM file with no pixels, or one that is cut short")
    frames = int(file.get("NumberOfFrames") or 1)
    if frames > 1:
        raise Unreadable(f"a DICOM file with {frames} frames; export the frame that is meant by itself")
    check_size(file.Columns, file.Rows)
    syntax = file.file_meta.TransferSyntaxUID
    try:
        get_decoder(syntax)
    except NotImplementedError:
        raise Unreadable(
            f"no decoder for the transfer syntax {syntax.name} ({syntax}); "
            "install GDCM's tools and try `gdcmconv --raw`, or export the file uncompressed"
        ) from None
    return pixel_array(file, index=0)


def _grey_picture(
    stored: NDArray[Any], file: pydicom.Dataset, rules: DicomRules
) -> tuple[NDArray[np.uint8], bool]:
    """Return a monochrome file's `stored` values as grey levels, and whether they needed the repair."""
    repair = rules.repair_rsna and _is_mislabelled(file)
    values = _as_signed(stored) if repair else _rescaled(stored, file)
    levels = min_max(values) if rules.scaling == "min-max" else _windowed(values, file, rules)
    if file.PhotometricInterpretation == "MONOCHROME1":
        levels = 255 - levels
    return levels, repair


def _is_mislabelled(file: pydicom.Dataset) -> bool:
    """Return whether this is one of the RSNA slices that hold signed values but declare them unsigned."""
    intercept = file.get("RescaleIntercept")
    return (
        (file.BitsStored, file.PixelRepresentation) == (12, 0) and intercept is not None and intercept > -100
    )


def _as_signed(stored: NDArray[Any]) -> Any:
    """Read a mislabelled slice as twelve bits in two's complement, which are Hounsfield units already."""
    return (stored.astype(np.int32) + 2048) % 4096 - 2048


def _rescaled(stored: NDArray[Any], file: pydicom.Dataset) -> Any:
    """Return the `stored` values in the modality's units, by the file's lookup table or its rescale."""
    if file.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, file)
    rescale = _functional_group(file, "PixelValueTransformationSequence")
    slope = _number(rescale, "RescaleSlope") or 1
    intercept = _number(rescale, "RescaleIntercept") or 0
    return stored * np.float32(slope) + np.float32(intercept)


def _windowed(values: NDArray[Any], file: pydicom.Dataset, rules: DicomRules) -> NDArray[np.uint8]:
    """Return `values` as grey levels: by the window of `rules` for CT, and otherwise by the file's own."""
    window = _functional_group(file, "FrameVOILUTSequence")
    level, width = _number(window, "WindowCenter"), _number(window, "WindowWidth")
    if _in_hounsfield_units(file, has_window=bool(width)):
        half = rules.window_width / 2
        return grey_levels(values, rules.window_level - half, rules.window_level + half)
    # Other values have no common scale, so the file's own display rule holds.
    if level is not None and width and window.get("VOILUTFunction") == "SIGMOID":
        return grey_levels(np.tanh(2 * (values - level) / width), -1, 1)
    if level is not None and width:
        white = level + width / 2
        if width > 1:  # DICOM's window ends one value lower, which would leave nothing of a narrower one
            white -= 1
        return grey_levels(values, level - width / 2, white)
    if tables := file.get("VOILUTSequence"):
        white = 2 ** tables[0].LUTDescriptor[2] - 1
        return grey_levels(apply_voi(np.rint(values).astype(np.int64), file), 0, white)
    if file.BitsAllocated == 8 and values.min() >= 0 and values.max() <= 255:
        return grey_levels(values, 0, 255)
    return min_max(values)


def _in_hounsfield_units(file: pydicom.Dataset, has_window: bool) -> bool:
    """Return whether the file's rescaled values are CT numbers.

    Not every CT file's are: an archive's export of a slice may be an 8-bit picture, or lack the rescale.
    """
    intercept = _number(_functional_group(file, "PixelValueTransformationSequence"), "RescaleIntercept")
    modality = file.get("Modality")
    # A file that names no modality is taken for CT if its intercept is negative.
    is_ct = modality == "CT" or (not modality and intercept is not None and intercept < 0)
    rescaled = intercept is not None or "ModalityLUTSequence" in file
    return bool(is_ct and file.BitsAllocated > 8 and (rescaled or not has_window))


def _functional_group(file: pydicom.Dataset, name: str) -> Any:
    """Return the functional group `name`, or else the file itself.

    Enhanced DICOM keeps in functional groups the tags that other files have at the top.
    """
    for groups in (file.get("PerFrameFunctionalGroupsSequence"), file.get("SharedFunctionalGroupsSequence")):
        if groups and groups[0].get(name):
            return groups[0].get(name)[0]
    return file


def _number(file: pydicom.Dataset, name: str) -> float | None:
    """Return the first value of the tag `name`, or None if the tag is missing or empty."""
    value = file.get(name)
    value = value[0] if isinstance(value, MultiValue) else value
    return None if value in (None, "") else float(value)
