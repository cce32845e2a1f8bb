"""Writes predicted boxes as Pascal VOC and as COCO."""

import json
from collections.abc import Sequence
from xml.etree import ElementTree

from pydantic import BaseModel

from iff_fcu_app.core.errors import printable


class Box(BaseModel, frozen=True):
    """One object that the model has found. Its edges are in pixels from the image's top left corner.

    Attributes:
        label: Its class.
        confidence: How sure the model is, from 0 to 1.
        left: Its left edge.
        top: Its top edge.
        right: Its right edge.
        bottom: Its bottom edge.
    """

    label: str
    confidence: float
    left: float
    top: float
    right: float
    bottom: float


def as_voc(name: str, size: tuple[int, int], boxes: Sequence[Box]) -> bytes:
    """Return the XML file of the image `name`, which has this `size` and these `boxes`."""

    def add(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for key, value in children.items():
            ElementTree.SubElement(element, key).text = str(value)
        return element

    root = ElementTree.Element("annotation")
    ElementTree.SubElement(root, "filename").text = printable(name)
    add(root, "size", width=size[0], height=size[1], depth=3)
    for box in boxes:
        item = add(root, "object", name=box.label, difficult=0, confidence=f"{box.confidence:.4f}")
        left, top, right, bottom = map(round, (box.left, box.top, box.right, box.bottom))
        add(item, "bndbox", xmin=min(left + 1, right), ymin=min(top + 1, bottom), xmax=right, ymax=bottom)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8"))


def as_coco(images: Sequence[tuple[str, tuple[int, int], Sequence[Box]]], classes: Sequence[str]) -> bytes:
    """Return a COCO file of the `images`, each given by its name, its size and its boxes of the `classes`."""
    listed, annotations = [], []
    for number, (name, (width, height), boxes) in enumerate(images, 1):
        listed.append({"id": number, "file_name": name, "width": width, "height": height})
        for box in boxes:
            across, down = box.right - box.left, box.bottom - box.top
            annotations.append(
                {
                    "image_id": number,
                    "category_id": 1 + classes.index(box.label),
                    "bbox": [round(value, 2) for value in (box.left, box.top, across, down)],
                    "area": round(across * down, 2),
                    "iscrowd": 0,
                    "score": round(box.confidence, 6),
                }
            )
    content = {
        "images": listed,
        "annotations": [{"id": number, **each} for number, each in enumerate(annotations, 1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes, 1)],
    }
    return json.dumps(content).encode()
