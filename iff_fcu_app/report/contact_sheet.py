"""Draws a contact sheet, which shows some decoded images of each site and class."""

import io
from collections.abc import Mapping, Sequence
from importlib.resources import files

from PIL import Image, ImageDraw, ImageFont

from iff_fcu_app.core.arrays import Pixels

MOST_SITES, MOST_CLASSES = 20, 24
ACROSS, DOWN = 3, 2  # the images in one cell
IN_A_CELL = ACROSS * DOWN
CLASSES_IN_A_BLOCK = 6
SIDE, GAP, LINE, LABEL = 72, 12, 24, 150  # in pixels: an image, between cells, a heading, the sites' names


def contact_sheet(
    cells: Mapping[str, Mapping[str, Sequence[Pixels]]], classes: Sequence[str], title: str
) -> bytes:
    """Return a PNG file with a row for each site in `cells`, and a column for each of the `classes`."""
    font = ImageFont.truetype(str(files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"), 14)
    width, height = ACROSS * (SIDE + 2) + GAP, DOWN * (SIDE + 2) + GAP
    blocks = [
        classes[start : start + CLASSES_IN_A_BLOCK] for start in range(0, len(classes), CLASSES_IN_A_BLOCK)
    ]
    block_height = LINE + len(cells) * height
    size = (
        max(LABEL + len(blocks[0]) * width, int(font.getlength(title)) + 2 * GAP),
        2 * LINE + len(blocks) * block_height,
    )
    sheet = Image.new("RGB", size, "#dde6ee")  # a tint, against which both black and white images show
    draw = ImageDraw.Draw(sheet)

    def write(text: str, left: int, top: int, room: int) -> None:
        shown = text
        while font.getlength(shown) > room:
            shown = shown[:-2] + "…"
        draw.text((left, top), shown, "black", font)

    write(title, GAP, GAP, size[0])
    for number, block in enumerate(blocks):
        top = 2 * LINE + number * block_height
        for column, name in enumerate(block):
            write(name, LABEL + column * width, top, width - GAP)
        for row, (site, by_class) in enumerate(cells.items()):
            row_top = top + LINE + row * height
            write(site, GAP, row_top + SIDE - GAP, LABEL - 2 * GAP)
            for column, name in enumerate(block):
                for place, pixels in enumerate(by_class[name]):
                    # Enlarged pixels stay square, since the sheet is to show how little the model sees.
                    method = Image.Resampling.NEAREST if len(pixels) < SIDE else Image.Resampling.BILINEAR
                    left = LABEL + column * width + place % ACROSS * (SIDE + 2)
                    image = Image.fromarray(pixels).resize((SIDE, SIDE), method)
                    sheet.paste(image, (left, row_top + place // ACROSS * (SIDE + 2)))
    file = io.BytesIO()
    sheet.save(file, "PNG", compress_level=1)
    return file.getvalue()
