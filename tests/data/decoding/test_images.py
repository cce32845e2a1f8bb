import numpy as np
import pytest
from PIL import Image

from iff_fcu_app.core.config import DataSettings, DicomRules
from iff_fcu_app.data.dataset import Sample
from iff_fcu_app.data.decoding import images
from iff_fcu_app.data.decoding.decoder import Decoder
from iff_fcu_app.data.decoding.pixels import Unreadable
from tests.support.helpers import noise

GREY = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


def decode(path, size=8):
    return images.decode(path, size, DicomRules())


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn me clockwise"
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


@pytest.mark.parametrize("name", ["a.png", "a.TIF"])
@pytest.mark.parametrize(
    "save",
    [
        lambda path: Image.fromarray(GREY).save(path),
        lambda path: Image.fromarray(GREY).convert("RGBA").save(path),
        lambda path: Image.fromarray(GREY).convert("P").save(path),
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
        rotated,
    ],
)
def test_the_decoder_gives_what_a_viewer_shows(tmp_path, save, name):
    save(tmp_path / name)
    np.testing.assert_array_equal(decode(tmp_path / name).pixels, np.dstack([GREY] * 3))


def test_a_rotated_photo_is_turned(tmp_path):
    rotated(tmp_path / "a.jpg")
    np.testing.assert_allclose(decode(tmp_path / "a.jpg").pixels[..., 0], GREY, atol=8)


def test_a_float_tiff_spans_black_to_white(tmp_path):
    Image.fromarray(GREY.astype(np.float32) * 40 - 1000).save(tmp_path / "a.tif")
    np.testing.assert_allclose(decode(tmp_path / "a.tif").pixels[..., 0], GREY / 252 * 255, atol=0.51)


def test_a_tiff_stack_is_refused_but_a_thumbnail_is_not(tmp_path):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "stack.tif", append_images=[page], save_all=True)
    page.save(tmp_path / "one.tif", append_images=[page.resize((2, 2))], save_all=True)
    np.testing.assert_array_equal(decode(tmp_path / "one.tif").pixels[..., 0], GREY)
    with pytest.raises(Unreadable, match="several pages"):
        decode(tmp_path / "stack.tif")


def test_one_picture_in_two_formats_is_a_copy(tmp_path):
    files = [noise(tmp_path / name, seed) for name, seed in [("a.png", 0), ("a.tif", 0), ("b.png", 1)]]
    png, tiff, other = map(decode, files)
    assert png.picture == tiff.picture != other.picture and png.content != tiff.content


@pytest.mark.parametrize("side", [9000, 14_000])  # the second is past Pillow's own limit too
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    Image.new("1", (side, side)).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    with pytest.raises(Unreadable, match="over the limit of 80,000,000 pixels"):
        decode(tmp_path / "a.png")


def test_too_large_a_file_is_not_read(tmp_path):
    with (tmp_path / "a.png").open("wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(Unreadable, match="512 MiB"):
        decode(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_file_cut_anywhere_is_unreadable_or_whole(tmp_path, name):
    file = noise(tmp_path / name, 0)
    content, whole = file.read_bytes(), decode(file)
    for length in range(0, len(content), 7):
        file.write_bytes(content[:length])
        (result,) = [each for some in Decoder(DataSettings()).decode_all([Sample(file)]) for each in some]
        assert isinstance(result, str) or result.picture == whole.picture
