"""model.json: all that is needed to use the weights without this package."""

from typing import Any

from pydantic import BaseModel

from iff_fcu_app.core.config import DicomRules


class ModelSpec(BaseModel, frozen=True):
    architecture: str  # timm.create_model(architecture, **arguments), or else module:function(**arguments)
    arguments: dict[str, Any]
    classes: tuple[str, ...]
    image_size: int  # RGB, resized to a square with Pillow's bilinear filter
    mean: tuple[float, ...]  # applied to values from 0 to 1
    std: tuple[float, ...]
    dicom: DicomRules = DicomRules()

    @property
    def is_own(self) -> bool:
        """The user's, not timm's."""
        return ":" in self.architecture

    @property
    def channels_last(self) -> bool:
        # A user's model may flatten with Tensor.view, which that layout breaks.
        return not self.is_own
