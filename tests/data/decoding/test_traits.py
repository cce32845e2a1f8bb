"""Files that used to lose their content without a word, or were refused."""

import io

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.decoding import images
from iff_fcu_app.data.decoding.pixels import Trait, Unreadable
from tests.support.dicom_files import dicom, save

MR = {"Modality": "MR", "RescaleSlope": None, "RescaleIntercept": None}
RAMP = np.array([[0, 250], [500, 1000]])


def decode(path, size=2, **data):
    rules = DataSettings(**{key.replace("_", "-"): value for key, value in data.items()}).dicom
    return images.decode(path, size, rules)


def grey(decoded):
    return decoded.pixels[..., 0].ravel().tolist()


@pytest.mark.parametrize("suffix", ["bmp", "webp", "pgm", "ppm"])
def test_further_formats_give_their_pixels(tmp_path, suffix):
    image = Image.fromarray(np.array([[0, 60], [120, 255]], np.uint8)).convert(
        "L" if suffix == "pgm" else "RGB"
    )
    image.save(path := tmp_path / f"a.{suffix}", lossless=True)
    assert grey(decode(path)) == [0, 60, 120, 255]


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_16_bit_file_takes_its_range_from_the_settings(tmp_path, suffix):
    Image.fromarray(np.array([[864, 964], [1064, 1264]], np.uint16)).save(path := tmp_path / f"a.{suffix}")
    assert grey(decode(path)) == [3, 4, 4, 5] and decode(path).traits == Trait.DEEP | Trait.FLAT
    assert grey(decode(path, value_range="min-max")) == [0, 64, 128, 255]
    windowed = decode(path, value_range=[964, 1219])
    assert grey(windowed) == [0, 0, 100, 255] and windowed.traits == Trait.DEEP


@pytest.mark.parametrize("scaling", ["window", "min-max"])
@pytest.mark.parametrize(
    ("padding", "tags"),
    [
        (-32768, {"PixelPaddingValue": -32768}),
        (-1990, {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -1500}),
        (30000, {"PixelPaddingValue": 30000}),
    ],
)
def test_padding_has_no_say_in_the_range_and_is_black(tmp_path, scaling, padding, tags):
    stored = np.array([[padding, 0], [250, 1000]], np.int16)
    path = save(dicom(stored, **MR, **tags), tmp_path / "a.dcm")
    assert grey(decode(path, dicom_scaling=scaling)) == [0, 0, 64, 255]
    path = save(dicom(stored, **MR, **tags, PhotometricInterpretation="MONOCHROME1"), tmp_path / "b.dcm")
    assert grey(decode(path, dicom_scaling=scaling)) == [0, 255, 191, 0]


def test_an_exact_window_does_not_end_one_value_lower(tmp_path):
    stored, window = np.array([[0, 1], [2, 4]], np.uint16), {"WindowCenter": 2, "WindowWidth": 4}
    exact = save(dicom(stored, **MR, **window, VOILUTFunction="LINEAR_EXACT"), tmp_path / "a.dcm")
    assert grey(decode(exact)) == [0, 64, 128, 255]
    assert grey(decode(save(dicom(stored, **MR, **window), tmp_path / "b.dcm"))) == [0, 85, 170, 255]


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
def test_a_long_table_of_8_bit_entries_does_not_wrap(tmp_path, dtype):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [1024, 0, 8])
    table.add_new("LUTData", "OW", (np.arange(1024) // 4).astype(dtype).tobytes())
    stored = np.array([[0, 300], [1000, 2000]], np.uint16)
    assert grey(decode(save(dicom(stored, **MR, VOILUTSequence=[table]), tmp_path / "a.dcm"))) == [
        0,
        75,
        250,
        255,
    ]


@pytest.mark.parametrize("is_implicit", [True, False])
def test_dicom_needs_no_preamble_if_its_name_says_what_it_is(tmp_path, is_implicit):
    file = pydicom.Dataset(dicom(RAMP.astype(np.uint16), **MR))
    pydicom.dcmwrite(path := tmp_path / "a.dcm", file, implicit_vr=is_implicit, little_endian=True)
    assert b"DICM" not in path.read_bytes() and grey(decode(path)) == [0, 64, 128, 255]
    path.write_text("not an image")
    with pytest.raises(Unreadable, match="not a DICOM file"):
        decode(path)


def test_a_jpeg_with_subsampled_chroma_is_not_rgb_whatever_its_header_says(tmp_path):
    Image.new("RGB", (16, 16), (19, 19, 19)).save(
        jpeg := io.BytesIO(), "JPEG", subsampling="4:2:2", quality=100
    )
    without_jfif = jpeg.getvalue()[:2] + jpeg.getvalue()[20:]
    assert b"JFIF" not in without_jfif
    colour = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 0}
    file = dicom(np.zeros((16, 16), np.uint8), 8, **MR, **colour, PixelData=encapsulate([without_jfif]))
    file.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    assert np.abs(decode(save(file, tmp_path / "a.dcm")).pixels.astype(int) - 19).max() <= 1


@pytest.mark.parametrize(
    ("tags", "trait"),
    [
        ({"WindowCenter": -600, "WindowWidth": 1500}, Trait.OTHER_WINDOW),
        ({"WindowCenter": 40, "WindowWidth": 400}, Trait.OTHER_WINDOW),
        ({"WindowCenter": [600, 36], "WindowWidth": [2800, 80]}, Trait(0)),
        ({"PresentationLUTShape": "INVERSE"}, Trait.DISPUTED_SHAPE),
        (
            {"PresentationLUTShape": "IDENTITY", "PhotometricInterpretation": "MONOCHROME1"},
            Trait.DISPUTED_SHAPE,
        ),
        ({"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"}, Trait(0)),
    ],
)
def test_a_header_that_casts_doubt_is_noticed(tmp_path, tags, trait):
    stored = np.array([[0, 1044], [1064, 2000]], np.uint16)
    assert decode(save(dicom(stored, **tags), tmp_path / "a.dcm")).traits == Trait.CT | trait


def test_signed_ct_is_noticed_in_any_format_and_repaired_on_request(tmp_path):
    path = save(
        dicom(np.array([[3096, 20], [40, 80]], np.uint16), 12, RescaleIntercept=0), tmp_path / "a.dcm"
    )
    assert grey(decode(path))[0] == 255 and Trait.MISLABELLED in decode(path).traits
    repaired = decode(path, repair_signed_ct=True)
    assert grey(repaired) == [0, 64, 128, 255] and repaired.traits == Trait.CT | Trait.REPAIRED
