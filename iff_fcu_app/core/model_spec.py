"""The content of model.json, which is all that is needed to use the weights without this package."""

from typing import Any

from pydantic import BaseModel

from iff_fcu_app.core.config import CLASSIFICATION, DicomRules

RIDGE_MODEL = "iff_fcu_app.ml.ridge_model:RidgeModel"
# The networks that the tasks build from other libraries' parts.
DETECTOR = "iff_fcu_app.ml.tasks.detector:Detector"
MONAI_UNET, MONAI_RESNET = "monai.networks.nets:UNet", "monai.networks.nets:ResNet"
BUILT_IN = (DETECTOR, MONAI_UNET, MONAI_RESNET)


class ModelSpec(BaseModel, frozen=True):
    """How to build a model, and how to prepare its input.

    Attributes:
        architecture: A name for timm.create_model, or a function or a class as module:name.
        arguments: The keyword arguments of that call.
        classes: The classes, in the order of the model's outputs.
        image_size: The side of the RGB square to which Pillow's bilinear filter resizes an image.
        mean: What is subtracted from each channel, whose values run from 0 to 1.
        std: What each channel is then divided by.
        dicom: The rules by which DICOM values become grey levels.
        frozen_digest: With a frozen backbone, the SHA-256 of all weights except the head's.
        task: The task's name.
        volume_size: If the images are volumes, their sides from left to right, back to front, and bottom to
            top.
        spacing: The sides of a voxel in millimetres, unless each volume is stretched to that size.
    """

    architecture: str
    arguments: dict[str, Any]
    classes: tuple[str, ...]
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dicom: DicomRules = DicomRules()
    frozen_digest: str | None = None
    task: str = CLASSIFICATION
    volume_size: tuple[int, int, int] | None = None
    spacing: tuple[float, float, float] | None = None

    @property
    def sides(self) -> tuple[int, ...]:
        """The sides of one image or volume."""
        return self.volume_size or (self.image_size, self.image_size)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the model's input for one image: its channels, and then its sides."""
        return (len(self.mean), *self.sides)

    @property
    def frozen(self) -> bool:
        """Whether the model is a frozen backbone with a solved head."""
        return self.architecture == RIDGE_MODEL

    @property
    def dense(self) -> bool:
        """Whether that head runs at each place of the image."""
        return self.frozen and "dense" in self.arguments

    @property
    def backbone(self) -> "ModelSpec":
        """The description of a frozen model's backbone. Any other model is its own backbone."""
        if not self.frozen:
            return self
        network = {"architecture": self.arguments["backbone"], "arguments": self.arguments["arguments"]}
        return self.model_copy(update=network)

    @property
    def is_own(self) -> bool:
        """Whether the backbone is a user's own, and neither timm's nor a task's."""
        return ":" in self.backbone.architecture and self.architecture not in BUILT_IN

    @property
    def channels_last(self) -> bool:
        """Whether the model may use the channels-last memory layout.

        A user's model may flatten with Tensor.view, which that layout breaks.
        """
        return not (self.is_own or self.volume_size)
