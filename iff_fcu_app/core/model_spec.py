"""The content of model.json, which is all that is needed to use the weights without this package."""

from typing import Any

from pydantic import BaseModel

from iff_fcu_app.core.config import DicomRules

RIDGE_MODEL = "iff_fcu_app.ml.ridge_model:RidgeModel"


class ModelSpec(BaseModel, frozen=True):
    """How to build a model, and how to prepare its input.

    Attributes:
        architecture: A name for timm.create_model, or a user's own module:function.
        arguments: The keyword arguments of that call.
        classes: The classes, in the order of the model's outputs.
        image_size: The side of the RGB square to which Pillow's bilinear filter resizes an image.
        mean: What is subtracted from each channel, whose values run from 0 to 1.
        std: What each channel is then divided by.
        dicom: The rules by which DICOM values become grey levels.
        frozen_digest: With a frozen backbone, the SHA-256 of all weights except the head's.
    """

    architecture: str
    arguments: dict[str, Any]
    classes: tuple[str, ...]
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dicom: DicomRules = DicomRules()
    frozen_digest: str | None = None

    @property
    def frozen(self) -> bool:
        """Whether the model is a frozen backbone with a solved head."""
        return self.architecture == RIDGE_MODEL

    @property
    def backbone(self) -> "ModelSpec":
        """The description of a frozen model's backbone. Any other model is its own backbone."""
        if not self.frozen:
            return self
        network = {"architecture": self.arguments["backbone"], "arguments": self.arguments["arguments"]}
        return self.model_copy(update=network)

    @property
    def is_own(self) -> bool:
        """Whether the backbone is a user's own, and not one of timm's."""
        return ":" in self.backbone.architecture

    @property
    def channels_last(self) -> bool:
        """Whether the model may use the channels-last memory layout.

        A user's model may flatten with Tensor.view, which that layout breaks.
        """
        return not self.is_own
