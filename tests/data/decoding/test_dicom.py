import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.decoding import images
from iff_fcu_app.data.decoding.pixels import Trait, Unreadable
from tests.support.dicom_files import dicom, save

HOUNSFIELD = np.array([[-1000, 0, 16], [32, 48, 64], [80, 100, 1000]])
BRAIN = [[0, 0, 51], [102, 153, 204], [255, 255, 255]]  # 255 * HU / 80, clipped
STORED = (HOUNSFIELD + 1024).astype(np.uint16)
NO_RESCALE = {"RescaleSlope": None, "RescaleIntercept": None}


@pytest.fixture
def decode(tmp_path):
    def decoded(file, name="a.dcm", **data):
        rules = DataSettings(**{key.replace("_", "-"): value for key, value in data.items()}).dicom
        return images.decode(save(file, tmp_path / name), file.Rows, rules)

    return decoded


def grey(decoded):
    assert (decoded.pixels == decoded.pixels[..., :1]).all()
    return decoded.pixels[..., 0].tolist()


@pytest.mark.parametrize(
    "file",
    [
        dicom(STORED),
        dicom(STORED, 12),
        dicom(HOUNSFIELD.astype(np.int16), RescaleIntercept=0),
        dicom(STORED // 2, RescaleSlope=2),
        dicom(STORED, WindowCenter=600, WindowWidth=2000),
        dicom(STORED, Modality=None),
    ],
    ids=["unsigned", "12 bits", "signed", "slope", "a bone window of its own", "no modality"],
)
def test_ct_is_rescaled_and_then_windowed(decode, file):
    assert grey(decode(file)) == BRAIN


def test_the_window_can_be_set_or_replaced_by_min_max(decode):
    wide = np.rint((HOUNSFIELD + 1000) / 2000 * 255)
    np.testing.assert_allclose(grey(decode(dicom(STORED), dicom_scaling="min-max")), wide, atol=1)
    narrow = decode(dicom(STORED), window_level=50, window_width=100)
    assert grey(narrow) == [[0, 0, 41], [82, 122, 163], [204, 255, 255]]


@pytest.mark.parametrize("name", ["IM000001", "1.2.840.113619.2", "a.DCM", "a.jpg"])
def test_dicom_is_known_by_its_content(decode, name):
    assert grey(decode(dicom(STORED), name)) == BRAIN


@pytest.mark.parametrize("window", [False, True])
def test_monochrome1_equals_its_monochrome2_twin(decode, window):
    values = np.random.default_rng(0).integers(0, 4096, (3, 3), dtype=np.uint16)
    pictures = []
    for stored, kind, centre in ((values, "MONOCHROME2", 1501), (4095 - values, "MONOCHROME1", 2595)):
        own = {"WindowCenter": centre, "WindowWidth": 2000} if window else {}
        file = dicom(stored, 12, Modality="DX", PhotometricInterpretation=kind, **NO_RESCALE, **own)
        pictures.append(grey(decode(file)))
    assert pictures[0] == pictures[1] and len(np.unique(pictures)) > 3


def test_other_modalities_use_their_own_first_window(decode):
    values = np.array([[50, 100], [151, 355]], np.uint16)
    file = dicom(values, Modality="MR", WindowCenter=[228, 9], WindowWidth=[256, 9], **NO_RESCALE)
    assert grey(decode(file)) == [[0, 0], [51, 255]]


@pytest.mark.parametrize(
    "file",
    [
        dicom(np.uint8(BRAIN), 8, WindowCenter=128, WindowWidth=256, RescaleIntercept=0),
        dicom(STORED, WindowCenter=1064.5, WindowWidth=81, **NO_RESCALE),
    ],
)
def test_ct_that_is_not_in_hounsfield_units_keeps_its_own_window(decode, file):
    assert grey(decode(file)) == BRAIN


def test_a_sigmoid_window(decode):
    file = dicom(STORED, Modality="MG", WindowCenter=40, WindowWidth=80, VOILUTFunction="SIGMOID")
    np.testing.assert_allclose(grey(decode(file)), 255 / (1 + np.exp(-4 * (HOUNSFIELD - 40) / 80)), atol=0.51)


def test_colour_stays_as_it_is(decode):
    colours = np.random.default_rng(0).integers(0, 200, (3, 3, 3), dtype=np.uint8)
    np.testing.assert_array_equal(decode(dicom(colours, 8, Modality="US", **NO_RESCALE)).pixels, colours)


@pytest.mark.parametrize(
    ("format", "bits", "intercept", "repaired"),
    [
        ("rsna-ich", 12, 0, True),
        ("table", 12, 0, False),
        ("rsna-ich", 16, 0, False),
        ("rsna-ich", 12, -100, False),
    ],
)
def test_only_the_rsna_signature_is_repaired(decode, format, bits, intercept, repaired):
    file = dicom(np.array([[3096, 40]] * 2, np.uint16), bits, RescaleIntercept=intercept)
    # In this window, each grey level is 8 HU, and 0 is -1,080.
    decoded = decode(file, format=format, window_level=-60, window_width=2040)
    hounsfield = [8 * level - 1080 for level in grey(decoded)[0]]
    assert (Trait.REPAIRED in decoded.traits) == repaired
    assert hounsfield == pytest.approx([-1000, 40] if repaired else [960, 40 + intercept], abs=4)


def compressed(syntax, frame):
    file = dicom(STORED, 12)
    file.file_meta.TransferSyntaxUID, file.PixelData = syntax, encapsulate([frame])
    file["PixelData"].is_undefined_length = True
    return file


FRAMES = {
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_encode(STORED, lossless=True, predictor=1, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode(STORED),
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_encode(
        STORED, codecformat="J2K", bitspersample=12, reversible=True
    ),
}


@pytest.mark.parametrize("syntax", FRAMES, ids=lambda syntax: syntax.keyword)
def test_compressed_pixels_are_decoded_and_never_padded(decode, syntax):
    assert grey(decode(compressed(syntax, FRAMES[syntax]))) == BRAIN
    with pytest.raises(Unreadable, match="damaged DICOM"):
        decode(compressed(syntax, FRAMES[syntax][:-8]))


def test_rle_and_deflated_files_are_decoded(decode):
    rle, deflated = dicom(STORED), dicom(STORED)
    rle.compress(uid.RLELossless)
    deflated.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    assert grey(decode(rle)) == grey(decode(deflated)) == BRAIN


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (compressed(uid.MPEG2MPML, b"\0\0"), r"MPEG2 .* \(1.2.840.10008.1.2.4.100\); install"),
        (dicom(STORED, PixelData=STORED.tobytes()[:-4]), "damaged DICOM"),
        (dicom(np.zeros((2, 4, 4), np.uint16)), "2 frames"),
        (dicom(STORED, Rows=9000, Columns=9000), "over the limit"),
    ],
    ids=["no decoder", "truncated", "frames", "too large"],
)
def test_a_bad_file_says_why(decode, file, message):
    with pytest.raises(Unreadable, match=message):
        decode(file)
