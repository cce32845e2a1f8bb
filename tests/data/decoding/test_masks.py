"""A mask gives the same classes however it was saved, or an error that names it."""

import numpy as np
import pytest
from PIL import Image

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.dataset import Sample
from iff_fcu_app.data.decoding import masks
from iff_fcu_app.data.decoding.decoder import Decoder
from iff_fcu_app.data.decoding.pixels import Unreadable

SMALL = np.zeros((16, 16), np.uint8)
SMALL[2:6, 4:12], SMALL[8:14, 0:4] = 1, 2
TWO = SMALL.repeat(2, 0).repeat(3, 1)  # 48 by 32 pixels
ONE = (TWO > 0).astype(np.uint8)


def with_palette(values, colours):
    image = Image.fromarray(values).convert("P")
    image.putpalette(colours)
    return image


def decoded(folder, mask, classes, name="mask.png", **settings):
    Image.new("RGB", (48, 32)).save(folder / "image.png")
    if mask is not None:
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(folder / name)
    data = DataSettings().model_copy(update={"task": "segmentation", "image_size": 16, **settings})
    return Decoder(data, classes).decode(Sample(folder / "image.png", folder / name)).target


@pytest.mark.parametrize(
    ("mask", "name"),
    [
        (ONE, "ones.png"),
        (255 * ONE, "white.png"),
        (255 * ONE, "white.jpg"),
        (ONE > 0, "one-bit.png"),
        (65535 * ONE.astype(np.uint16), "16-bit.png"),
        (ONE.astype(np.float32), "floats.tif"),
        (np.dstack([255 * ONE] * 3), "rgb.png"),
        (np.dstack([200 * ONE, 0 * ONE, 0 * ONE]), "red.png"),
        (Image.fromarray(255 * ONE).convert("RGBA"), "opaque.png"),
        (with_palette(ONE, [0, 0, 0, 128, 0, 0]), "palette.png"),
        (with_palette(1 - ONE, [255, 255, 255, 0, 0, 0]), "white-first.png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_of_one_class_as_programs_save_it(tmp_path, mask, name):
    assert np.array_equal(decoded(tmp_path, mask, ["a"], name), SMALL > 0)


def test_a_palettes_numbers_are_the_classes_and_other_values_can_be_listed(tmp_path):
    palette = with_palette(TWO, [0, 0, 0, 0, 128, 0, 128, 0, 0])
    assert np.array_equal(decoded(tmp_path, palette, ["a", "b"]), SMALL)
    levels = np.uint8([0, 255, 128])[TWO]
    assert np.array_equal(decoded(tmp_path, levels, ["a", "b"], mask_values=(255, 128)), SMALL)


def test_an_image_with_no_object_has_an_empty_target(tmp_path):
    assert not decoded(tmp_path, 0 * ONE, ["a"]).any()
    assert not decoded(tmp_path, with_palette(0 * ONE, [255, 255, 255, 255, 0, 0]), ["a"]).any()


def test_no_class_is_lost_in_the_resizing_even_if_two_share_a_pixel(tmp_path):
    mask = TWO.copy()
    mask[30, 45], mask[30, 47] = 3, 4
    found = decoded(tmp_path, mask, list("abcd"))
    assert np.array_equal(found[:14], SMALL[:14]) and sorted(found[14:, 14:].ravel()) == [0, 0, 3, 4]


@pytest.mark.parametrize(
    ("mask", "classes", "name", "message"),
    [
        (ONE.T.copy(), "a", "m.png", "it has 32 by 48 pixels, and the image 48 by 32"),
        (SMALL, "ab", "m.png", "it has 16 by 16 pixels"),
        (TWO, "a", "m.png", r"values \(2\) that are neither 0 nor a class's|values \(1, 2\)"),
        (127 * TWO, "ab", "m.png", "data.mask-values"),
        (TWO, "ab", "m.jpg", "JPEG blurs"),
        (np.dstack([255 * ONE] * 4), "a", "m.png", "transparent"),
        (np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])[TWO], "ab", "m.png", "several colours"),
        (None, "a", "m.png", "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_mask_is_named(tmp_path, mask, classes, name, message):
    with pytest.raises(Unreadable, match=rf"its mask {tmp_path / name}: .*({message})"):
        decoded(tmp_path, mask, list(classes), name)


@pytest.mark.parametrize(("classes", "values"), [("a", ()), ("ab", ()), ("ab", (300, 7))])
def test_a_predicted_mask_is_read_back_as_the_same_classes(tmp_path, classes, values):
    truth = SMALL.clip(0, len(classes))
    probabilities = np.moveaxis(np.eye(1 + len(classes), dtype=np.float32)[truth], -1, 0)
    file = masks.as_png(probabilities, (48, 32), DataSettings().model_copy(update={"mask_values": values}))
    (tmp_path / "mask.png").write_bytes(file)
    assert np.mean(decoded(tmp_path, None, list(classes), mask_values=values) == truth) > 0.98
