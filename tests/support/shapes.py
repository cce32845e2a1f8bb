"""Generated studies for the other tasks: bright and dark blocks on noise, at three sites."""

import json

import nibabel
import numpy as np
from PIL import Image

from tests.support.helpers import CLINICS, ROOT, TINY

CLASSES = ("bright", "dark")
TASKS = ("multilabel", "segmentation", "volumes", "detection", "own")
COUNT = 54  # the images 2k and 2k+1 are patient pk's, who is at the site k % 3
SIZE = (40, 24)  # width and height


def drawn(number, shape=SIZE[::-1]):
    """Returns an image, its mask, and each block's class with its first and last corner. Some have none."""
    random = np.random.default_rng(number)
    image, mask, blocks = random.integers(100, 156, shape).astype(np.uint8), np.zeros(shape, np.uint8), []
    for label in np.flatnonzero(random.random(2) < (0.8, 0.5)):
        sides = random.integers(6, 10, len(shape))
        start = random.integers(0, np.array(shape) - sides)
        place = tuple(map(slice, start, start + sides))
        image[place], mask[place] = (250, 5)[label], label + 1
        blocks.append((CLASSES[label], start, start + sides))
    return image, mask, blocks


def write_study(root, task, numbers=range(COUNT), name="labels"):
    """Writes the images with these numbers, and returns the settings that read them."""
    root.mkdir(exist_ok=True)
    rows, images, boxes = ["path,label,mask,site,group"], [], []
    for number in numbers:
        site, group = CLINICS[number // 2 % 3], f"p{number // 2}"
        if task == "volumes":
            image, mask, blocks = drawn(number, (12, 20, 14))
            files = f"{number}.nii.gz", f"{number}-truth.nii.gz"
        else:
            image, mask, blocks = drawn(number)
            files = f"{number}.png", f"{number}-truth.png"
        for file, values in zip(files, (image, mask), strict=True):
            if (root / file).exists():  # a new file would be decoded again
                continue
            if task == "volumes":
                nibabel.save(nibabel.Nifti1Image(values, np.diag([-1.0, 1, 2, 1])), root / file)
            else:
                Image.fromarray(values).save(root / file)
        label = "|".join(block[0] for block in blocks) or "No Finding"
        rows.append(
            f"{files[0]},{20 + 30 * len(blocks) if task == 'own' else label},{files[1]},{site},{group}"
        )
        images.append({"id": number, "file_name": files[0], "site": site, "group": group})
        for label, start, end in blocks:
            bbox = [*start[::-1].tolist(), *(end - start)[::-1].tolist()]
            boxes.append({"image_id": number, "category_id": CLASSES.index(label), "bbox": bbox})
    path = root / f"{name}.{'json' if task == 'detection' else 'csv'}"
    categories = [{"id": number, "name": label} for number, label in enumerate(CLASSES)]
    coco = json.dumps({"images": images, "annotations": boxes, "categories": categories})
    path.write_text(coco if task == "detection" else "\n".join(rows) + "\n", encoding="utf-8")
    return [
        *TINY,
        "data.format=table",
        f"data.path={path}",
        "sites.split=column",
        "train.batch-size=4",
        *OF_TASK[task],
    ]


MASKS = ("data.task=segmentation", "data.classes=[bright,dark]")
OF_TASK = {
    "multilabel": ("data.task=multilabel",),
    "segmentation": MASKS,
    "volumes": (*MASKS, "data.volume-size=[8,16,8]"),
    "detection": ("data.task=detection", "data.format=coco", "data.image-size=32"),
    "own": (f"data.task={ROOT}/examples/fraction.py:Fraction", "data.classes=[fraction]"),
}
