"""Refuses data settings that contradict the format or the task, before anything is read."""

from importlib.util import find_spec

from iff_fcu_app.core.config import DataSettings, short_name
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.tasks.task import AnnotationKind

# For each kind of annotation, the formats that give it. A user's own Dataset gives classes.
FORMATS: dict[AnnotationKind, tuple[str, ...]] = {
    "class": ("digits", "isic2018", "rsna-ich", "folder", "table", "medmnist"),
    "findings": ("table", "rsna-ich", "medmnist"),
    "mask": ("table", "isic2018", "decathlon"),
    "boxes": ("voc", "coco"),
    "text": ("table",),
}
OF_VOLUMES = ("table", "folder", "decathlon", "medmnist")
TASK_OF_FORMAT = {"decathlon": "segmentation", "voc": "detection", "coco": "detection"}


def check_format(data: DataSettings) -> None:
    """Raise an InputError unless the format, the task and the other settings in `data` go together."""
    annotation, name = find_task(data.task).annotation, short_name(data.format)
    if name not in FORMATS[annotation] and not (":" in name and annotation == "class"):
        other = f", or set data.task={TASK_OF_FORMAT[name]}" if name in TASK_OF_FORMAT else ""
        raise InputError(
            f"The format {name} does not suit the task {short_name(data.task)}. Choose data.format from "
            f"{', '.join(FORMATS[annotation])}{other}."
        )
    has_map = bool(data.label_map) and annotation != "boxes"
    if name not in ("table", "folder") and (data.exclude or has_map or data.split_map or data.group_folder):
        raise InputError(
            "data.exclude, data.label-map, data.split-map and data.group-folder are for the formats table "
            "and folder. Drop them, or list the images in a table."
        )
    if annotation != "mask" and (data.masks or data.mask_values):
        raise InputError(
            "data.masks and data.mask-values are for masks. Drop them, or set data.task=segmentation."
        )
    if annotation == "mask" and (data.label_map or data.class_columns):
        raise InputError("Masks have no labels, so drop data.label-map and data.class-columns.")
    if data.mask_values and len(data.mask_values) != max(1, len(data.classes)):
        raise InputError("data.mask-values needs one value for each name in data.classes. List both.")
    if annotation == "mask" and len(data.classes) > 255:
        raise InputError("Masks can have up to 255 classes. Name fewer in data.classes.")
    if annotation == "text" and not data.classes:
        raise InputError(
            f"{short_name(data.task)} needs the names of its classes. List them in data.classes."
        )
    _check_volumes(data, name)


def _check_volumes(data: DataSettings, name: str) -> None:
    if not data.volume_size:
        if name == "decathlon" or data.spacing or data.channels > 1:
            raise InputError("The data is of volumes, which need data.volume-size, as in [64,64,64].")
    elif name not in OF_VOLUMES:
        raise InputError(
            f"The format {name} has no volumes. Drop data.volume-size, or choose from "
            f"{', '.join(OF_VOLUMES)}."
        )
    elif not find_spec("nibabel"):
        raise InputError("Volumes need the package nibabel. Run `pip install 'iff-fcu[monai]'`.")
