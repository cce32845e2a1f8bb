"""From a DICOM file to an 8-bit picture. docs/data.md gives the rules."""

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
    """The picture, and whether it needed the RSNA repair."""
    try:
        file = pydicom.dcmread(io.BytesIO(content))
        stored = _stored_values(file)
        if file.PhotometricInterpretation == "PALETTE COLOR":
            colours = apply_color_lut(stored, file)[..., :3]
            return grey_levels(colours, 0, np.iinfo(colours.dtype).max), False
        if stored.ndim == 3:  # pydicom has made it RGB
            return grey_levels(stored, 0, 2**file.BitsStored - 1), False
        repair = rules.repair_rsna and _is_mislabelled(file)
        # Repaired values are Hounsfield units already: twelve bits in two's complement.
        values = (stored.astype(np.int32) + 2048) % 4096 - 2048 if repair else _rescaled(stored, file)
        levels = min_max(values) if rules.scaling == "min-max" else _windowed(values, file, rules)
        return (255 - levels if file.PhotometricInterpretation == "MONOCHROME1" else levels), repair
    except Unreadable:
        raise
    except InvalidDicomError:
        raise Unreadable("not a DICOM file, or one without its preamble; export it again") from None
    except Exception as error:  # pydicom raises many kinds for damaged files
        raise Unreadable(f"damaged DICOM ({' '.join(str(error).split())[:200]})") from None


def patient_id(path: Path) -> str:
    """Empty if the header has none, or cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["PatientID"])
            return str(header.get("PatientID") or "")
    except Exception:
        return ""


def _stored_values(file: pydicom.Dataset) -> NDArray[Any]:
    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise Unreadable("a DICOM file with no pixels, or one that is cut short")
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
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


def _is_mislabelled(file: pydicom.Dataset) -> bool:
    """Some RSNA slices hold signed values but say that they are unsigned."""
    intercept = file.get("RescaleIntercept")
    return (
        (file.BitsStored, file.PixelRepresentation) == (12, 0) and intercept is not None and intercept > -100
    )


def _rescaled(stored: NDArray[Any], file: pydicom.Dataset) -> Any:
    if file.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, file)
    rescale = _group(file, "PixelValueTransformationSequence")
    slope, intercept = _number(rescale, "RescaleSlope") or 1, _number(rescale, "RescaleIntercept") or 0
    return stored * np.float32(slope) + np.float32(intercept)


def _windowed(values: NDArray[Any], file: pydicom.Dataset, rules: DicomRules) -> NDArray[np.uint8]:
    window = _group(file, "FrameVOILUTSequence")
    level, width = _number(window, "WindowCenter"), _number(window, "WindowWidth")
    if _in_hounsfield_units(file, own_window=bool(width)):
        half = rules.window_width / 2
        return grey_levels(values, rules.window_level - half, rules.window_level + half)
    # Other values have no common scale, so the file's own display rule holds.
    if level is not None and width and window.get("VOILUTFunction") == "SIGMOID":
        return grey_levels(np.tanh(2 * (values - level) / width), -1, 1)
    if level is not None and width:
        return grey_levels(values, level - width / 2, level + width / 2 - (width > 1))
    if tables := file.get("VOILUTSequence"):
        white = 2 ** tables[0].LUTDescriptor[2] - 1
        return grey_levels(apply_voi(np.rint(values).astype(np.int64), file), 0, white)
    if file.BitsAllocated == 8 and values.min() >= 0 and values.max() <= 255:
        return grey_levels(values, 0, 255)
    return min_max(values)


def _in_hounsfield_units(file: pydicom.Dataset, own_window: bool) -> bool:
    """An archive's export of a CT slice may be an 8-bit picture, or lack the rescale."""
    intercept = _number(_group(file, "PixelValueTransformationSequence"), "RescaleIntercept")
    is_ct = file.get("Modality") == "CT" or (not file.get("Modality") and (intercept or 0) < 0)
    rescaled = intercept is not None or "ModalityLUTSequence" in file
    return bool(is_ct and file.BitsAllocated > 8 and (rescaled or not own_window))


def _group(file: pydicom.Dataset, name: str) -> Any:
    """Enhanced DICOM keeps in functional groups what other files have at the top."""
    for groups in (file.get("PerFrameFunctionalGroupsSequence"), file.get("SharedFunctionalGroupsSequence")):
        if groups and groups[0].get(name):
            return groups[0].get(name)[0]
    return file


def _number(file: pydicom.Dataset, name: str) -> float | None:
    value = file.get(name)
    value = value[0] if isinstance(value, MultiValue) else value
    return None if value in (None, "") else float(value)
