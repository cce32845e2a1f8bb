"""model.json: all that is needed to use the weights without this package."""

from typing import Any

from pydantic import BaseModel


class ModelSpec(BaseModel, frozen=True):
    architecture: str  # timm.create_model(architecture, **arguments)
    arguments: dict[str, Any]
    classes: tuple[str, ...]
    image_size: int  # RGB, resized to a square with Pillow's bilinear filter
    mean: tuple[float, ...]  # applied to values from 0 to 1
    std: tuple[float, ...]
