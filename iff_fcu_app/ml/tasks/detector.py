"""The network of the task `detection`. Run folders name this class, so it must keep its place."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import FeaturePyramidNetwork

WIDTH, HEAD_LAYERS = 64, 2


class Detector(nn.Module):
    """One of timm's backbones, with torchvision's feature pyramid and its FCOS head (Tian et al., 2019).

    Args:
        num_classes: The number of classes.
        backbone: A name for timm.create_model.
        arguments: Further keyword arguments of that call.
        strides: The strides of the backbone's feature maps on which objects are sought.
        pretrained: Whether to load the backbone's pretrained weights.
    """

    def __init__(
        self,
        num_classes: int,
        backbone: str,
        arguments: dict[str, Any],
        strides: Sequence[int],
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        with torch.device("meta"):
            whole: Any = timm.create_model(backbone, features_only=True, **arguments)
        levels = [whole.feature_info.reduction().index(stride) for stride in strides]
        self.backbone: Any = timm.create_model(
            backbone, pretrained=pretrained, features_only=True, out_indices=levels, **arguments
        )
        self.pyramid = FeaturePyramidNetwork([whole.feature_info.channels(level) for level in levels], WIDTH)
        self.head = FCOSHead(WIDTH, 1, num_classes, HEAD_LAYERS)

    def pooled_features(self, images: Tensor) -> Tensor:
        """Return the mean of the backbone's last feature map, in the shape (n, d)."""
        pooled: Tensor = self.backbone(images)[-1].mean((2, 3))
        return pooled

    def forward(self, images: Tensor) -> Tensor:
        """Return each place's logits, its distances to a box's four edges, and its centredness."""
        maps = self.pyramid({str(level): each for level, each in enumerate(self.backbone(images))})
        outputs = self.head([each.contiguous() for each in maps.values()])
        return torch.cat([outputs["cls_logits"], outputs["bbox_regression"], outputs["bbox_ctrness"]], dim=2)
