"""Turns a DICOM file into an 8-bit picture. docs/data.md gives the rules."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import JpegImagePlugin
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut, apply_modality_lut, get_decoder, pixel_array

from iff_fcu_app.core.config import DicomRules
from iff_fcu_app.data.decoding import dicom_codecs
from iff_fcu_app.data.decoding.pixels import Trait, Unreadable, check_size, grey_levels, min_max
from iff_fcu_app.data.files import is_dicom

dicom_codecs.register()


def picture(content: bytes, rules: DicomRules) -> tuple[NDArray[np.uint8], Trait]:
    """Return the picture in a DICOM file, and its traits.

    Args:
        content: The file's bytes.
        rules: How the file's values become grey levels.

    Raises:
        Unreadable: The file is damaged, or does not hold exactly one picture that can be decoded.
    """
    with _opened(content) as (file, stored):
        if file.PhotometricInterpretation == "PALETTE COLOR":
            colours = apply_color_lut(stored, file)[..., :3]
            return grey_levels(colours, 0, np.iinfo(colours.dtype).max), Trait(0)
        if stored.ndim == 3:  # pydicom has made it RGB
            return grey_levels(stored, 0, 2**file.BitsStored - 1), Trait(0)
        return _grey_picture(stored, file, rules)


def values_of(content: bytes, rules: DicomRules) -> tuple[pydicom.Dataset, NDArray[Any], Trait]:
    """Return the header of a slice's file, its values in the modality's units, and its traits.

    The arguments and the errors are those of `picture`.
    """
    with _opened(content) as (file, stored):
        if file.PhotometricInterpretation != "MONOCHROME2":
            raise Unreadable(f"it is {file.PhotometricInterpretation}, and a volume needs MONOCHROME2")
        return file, *_values(stored, file, rules)


@contextmanager
def _opened(content: bytes) -> Iterator[tuple[pydicom.Dataset, NDArray[Any]]]:
    """Yield the file with this `content` and its stored values, and turn any failure into Unreadable."""
    try:
        file = pydicom.dcmread(io.BytesIO(content)) if is_dicom(content) else _without_preamble(content)
        yield file, _stored_values(file)
    except Unreadable:
        raise
    except Exception as error:  # pydicom raises many kinds for damaged files
        raise Unreadable(f"damaged DICOM ({' '.join(str(error).split())[:200]})") from None


def patient_id(path: Path) -> str:
    """Return the PatientID of the file at `path`, or an empty text if it has none or cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["PatientID"], force=True)
            return str(header.get("PatientID") or "")
    except Exception:
        return ""


def _without_preamble(content: bytes) -> pydicom.Dataset:
    """Return the dataset in a file that lacks DICOM's preamble, as older archives write it."""
    # Such a file begins with a tag of the group 2 or 8. Anything else would be parsed as noise.
    if content[:2] not in (b"\2\0", b"\x08\0", b"\0\x08"):
        raise Unreadable("not a DICOM file; export it again")
    file = pydicom.dcmread(io.BytesIO(content), force=True)
    if "TransferSyntaxUID" not in file.file_meta:
        is_implicit, is_little_endian = file.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return file


def _stored_values(file: pydicom.Dataset) -> NDArray[Any]:
    """Return the file's single frame as it is stored, before any rescale or window."""
    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise Unreadable("a DICOM file with no pixels, or one that is cut short")
    frames = int(file.get("NumberOfFrames") or 1)
    if frames > 1:
        raise Unreadable(
            f"a DICOM file with {frames} frames; export the frame that is meant by itself, or a volume as "
            "NIfTI"
        )
    check_size(file.Columns, file.Rows)
    syntax = file.file_meta.TransferSyntaxUID
    try:
        get_decoder(syntax)
    except NotImplementedError:
        raise Unreadable(
            f"no decoder for the transfer syntax {syntax.name} ({syntax}); "
            "install GDCM's tools and try `gdcmconv --raw`, or export the file uncompressed"
        ) from None
    if syntax == uid.JPEGBaseline8Bit and file.PhotometricInterpretation == "RGB" and _is_subsampled(file):
        file.PhotometricInterpretation = "YBR_FULL_422"  # which it must be, whatever the header says
    return pixel_array(file, index=0)


def _is_subsampled(file: pydicom.Dataset) -> bool:
    """Return whether a JPEG's channels differ in resolution, as only brightness and chroma ever do."""
    frame = JpegImagePlugin.JpegImageFile(io.BytesIO(get_frame(file.PixelData, 0, number_of_frames=1)))
    return len({(across, down) for _, across, down, _ in frame.layer}) > 1


def _values(stored: NDArray[Any], file: pydicom.Dataset, rules: DicomRules) -> tuple[NDArray[Any], Trait]:
    """Return a monochrome file's `stored` values in the modality's units, and its traits."""
    traits = Trait(0)
    is_ct = _in_hounsfield_units(file)
    if _is_mislabelled(file) and rules.repair_rsna:
        traits |= Trait.REPAIRED
    elif _is_mislabelled(file) and is_ct and stored.max() >= 2048:  # no tissue is that dense
        traits |= Trait.MISLABELLED
    if rules.scaling == "window" and is_ct:
        traits |= Trait.CT | (Trait.OTHER_WINDOW if _has_other_window(file, rules) else 0)
    return _as_signed(stored) if Trait.REPAIRED in traits else _rescaled(stored, file), traits


def _grey_picture(
    stored: NDArray[Any], file: pydicom.Dataset, rules: DicomRules
) -> tuple[NDArray[np.uint8], Trait]:
    """Return a monochrome file's `stored` values as grey levels, and its traits."""
    values, traits = _values(stored, file, rules)
    levels = None
    if Trait.CT in traits:
        half = rules.window_width / 2
        levels = grey_levels(values, rules.window_level - half, rules.window_level + half)
    elif rules.scaling == "window":  # other values have no common scale
        levels = _as_displayed(values, file)
    is_inverted = file.PhotometricInterpretation == "MONOCHROME1"
    if levels is None:
        levels = _stretched(values, _padding(stored, file), is_inverted)
    if file.get("PresentationLUTShape") == ("IDENTITY" if is_inverted else "INVERSE"):
        traits |= Trait.DISPUTED_SHAPE
    return 255 - levels if is_inverted else levels, traits


def _padding(stored: NDArray[Any], file: pydicom.Dataset) -> NDArray[np.bool_]:
    """Return which of the `stored` values only pad the picture to a rectangle."""
    names = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    # A writer may give a signed value as an unsigned one, or the other way round.
    bounds = np.array([file.get(name) for name in names if isinstance(file.get(name), int)]).astype(
        stored.dtype
    )
    if not len(bounds):
        return np.full(stored.shape, False)
    return np.asarray((bounds.min() <= stored) & (stored <= bounds.max()))


def _stretched(values: NDArray[Any], padding: NDArray[np.bool_], is_inverted: bool) -> NDArray[np.uint8]:
    """Return `values` from 0 to 255. The `padding` has no say in that, and ends as black."""
    if padding.all() or not padding.any():
        return min_max(values)
    low, high = values[~padding].min(), values[~padding].max()
    return min_max(np.where(padding, high if is_inverted else low, values))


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


def _as_displayed(values: NDArray[Any], file: pydicom.Dataset) -> NDArray[np.uint8] | None:
    """Return `values` as grey levels by the file's own display rule, or None if it has none."""
    window = _functional_group(file, "FrameVOILUTSequence")
    level, width = _number(window, "WindowCenter"), _number(window, "WindowWidth")
    function = window.get("VOILUTFunction")
    if level is not None and width and function == "SIGMOID":
        return grey_levels(np.tanh(2 * (values - level) / width), -1, 1)
    if level is not None and width:
        white = level + width / 2
        # DICOM's usual window ends one value lower, which would leave nothing of a narrower one.
        if width > 1 and function != "LINEAR_EXACT":
            white -= 1
        return grey_levels(values, level - width / 2, white)
    if window.get("VOILUTSequence"):
        return _looked_up(values, window.VOILUTSequence[0], file.file_meta.TransferSyntaxUID.is_little_endian)
    if file.BitsAllocated == 8 and values.min() >= 0 and values.max() <= 255:
        return grey_levels(values, 0, 255)
    return None


def _looked_up(values: NDArray[Any], table: pydicom.Dataset, is_little_endian: bool) -> NDArray[np.uint8]:
    """Return `values` as grey levels by a VOI `table`. pydicom's own lookup wraps in a long 8-bit one."""
    length, first, bits = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        size = 2 if len(entries) >= 2 * (length or 2**16) else 1
        entries = np.frombuffer(entries, f"{'<' if is_little_endian else '>'}u{size}")[: length or 2**16]
    positions = np.rint(values).astype(np.int64) - first
    return grey_levels(np.take(np.array(entries, ndmin=1), positions, mode="clip"), 0, 2**bits - 1)


def _has_other_window(file: pydicom.Dataset, rules: DicomRules) -> bool:
    """Return whether the file has windows of its own, and all of them are far from that of `rules`."""
    window = _functional_group(file, "FrameVOILUTSequence")
    if _number(window, "WindowCenter") is None or not _number(window, "WindowWidth"):
        return False
    levels, widths = (np.array(window.get(name), float, ndmin=1) for name in ("WindowCenter", "WindowWidth"))
    return not any(
        abs(level - rules.window_level) <= rules.window_width and 1 / 4 <= width / rules.window_width <= 4
        for level, width in zip(levels, widths, strict=False)
    )


def _in_hounsfield_units(file: pydicom.Dataset) -> bool:
    """Return whether the file's rescaled values are CT numbers.

    Not every CT file's are: an archive's export of a slice may be an 8-bit picture, or lack the rescale.
    """
    intercept = _number(_functional_group(file, "PixelValueTransformationSequence"), "RescaleIntercept")
    modality = file.get("Modality")
    # A file that names no modality is taken for CT if its intercept is negative.
    is_ct = modality == "CT" or (not modality and intercept is not None and intercept < 0)
    rescaled = intercept is not None or "ModalityLUTSequence" in file
    has_window = _number(_functional_group(file, "FrameVOILUTSequence"), "WindowWidth")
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
