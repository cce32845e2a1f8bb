import numpy as np
import pytest
from PIL import Image

from iff_fcu_app.data import images
from iff_fcu_app.data.cache import UnreadableImages, cached_images
from iff_fcu_app.data.isic2018 import IMAGES
from iff_fcu_app.errors import InputError

GREY = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn me clockwise"
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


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
def test_the_decoder_gives_what_a_viewer_shows(tmp_path, save):
    save(tmp_path / "a.png")
    np.testing.assert_array_equal(images.load(tmp_path / "a.png", 8)[0], np.dstack([GREY] * 3))


def test_an_image_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 63)
    Image.fromarray(GREY).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="over the limit of 63 pixels"):
        images.load(tmp_path / "a.png", 8)


def test_images_are_decoded_once_and_again_after_a_change(isic):
    files, decoded = sorted((isic / IMAGES).iterdir()), []
    first, digest = cached_images(files, 8, decoded.append)
    np.testing.assert_array_equal(first, [images.load(file, 8)[0] for file in files])
    assert cached_images(files, 8, decoded.append)[1] == digest and sum(decoded) == 90

    assert cached_images(files, 9, decoded.append)[0].shape == (90, 9, 9, 3)
    files[0].write_bytes(files[1].read_bytes())
    changed, other_digest = cached_images(files, 8, decoded.append)
    np.testing.assert_array_equal(changed[0], first[1])
    assert other_digest != digest


def test_every_bad_file_is_named_in_one_message(isic):
    files = sorted((isic / IMAGES).iterdir())
    files[3].write_bytes(files[3].read_bytes()[:-100])
    files[40].write_text("<html>")
    files[80].unlink()
    with pytest.raises(UnreadableImages) as caught:
        cached_images(files, 8, lambda count: None)
    assert [fault.partition(": ")[0] for fault in caught.value.faults] == [str(files[n]) for n in (3, 40, 80)]
