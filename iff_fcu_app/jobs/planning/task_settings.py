"""Refuses settings that do not suit the task or volumes, and jobs whose packages are missing."""

from importlib.util import find_spec

from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.tasks.lookup import find_task

WITH_A_HEAD = ("classification", "multilabel", "segmentation")
OF_PICTURES = ("crop", "blur", "affine")


def check_task(settings: Settings) -> None:
    """Raise an InputError if the task or the volumes do not go with the other `settings`."""
    data, model = settings.data, settings.model
    has_masks = find_task(data.task).annotation == "mask"
    if (has_masks or data.volume_size) and not find_spec("monai"):
        raise InputError("Masks and volumes need the package monai. Run `pip install 'iff-fcu[monai]'`.")
    if model.freeze and (data.volume_size or data.task not in WITH_A_HEAD):
        raise InputError(
            f"A frozen backbone serves 2D images with the tasks {', '.join(WITH_A_HEAD)}, and this run has "
            f"{'volumes' if data.volume_size else short_name(data.task)}. Drop model.freeze. The method "
            "retrain removes data exactly in any run."
        )
    if model.freeze and has_masks and not model.layers:
        raise InputError("A frozen backbone gives masks from its feature maps. Name those in model.layers.")
    if not data.volume_size:
        return
    if unsuited := [name for name in settings.train.augment if name in OF_PICTURES]:
        raise InputError(f"train.augment: {abridged(unsuited)} cannot be applied to volumes. Drop that.")
    if "transpose" in settings.train.augment and data.volume_size[0] != data.volume_size[1]:
        raise InputError(
            "train.augment: transpose swaps a volume's first two axes, which must be equally long."
        )
    if model.mean or model.std:
        raise InputError("model.mean and model.std are for RGB images. For volumes, drop them.")
