"""Trains and predicts boxes, with the loss and the suppression of torchvision's FCOS."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.models.detection.image_list import ImageList

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.model_spec import DETECTOR
from iff_fcu_app.core.tasks.detection import CORNERS, LABEL, MAX_BOXES, PADDING
from iff_fcu_app.ml.tasks.objective import Network, Objective

LEAST_CONFIDENCE = 0.1
MOST_OVERLAP = 0.5  # of two predicted boxes of one class, as their IoU
LARGE_IMAGE = 256  # beyond this side, large objects get a third feature map


class DetectionObjective(Objective):
    """Each class at each place of the feature maps is a unit, which is absent or present."""

    @classmethod
    def network(cls, settings: Settings, classes: Sequence[str]) -> Network:
        """Return the detector, with `model.name` as its backbone."""
        if ":" in settings.model.name:
            raise InputError(
                "In detection, model.name is the backbone. Choose one of timm's, or write a task."
            )
        backbone, arguments = super().network(settings, classes)
        strides = [8, 16, 32] if settings.data.image_size > LARGE_IMAGE else [8, 16]
        if settings.data.image_size % strides[-1]:
            raise InputError(f"The detector needs a multiple of {strides[-1]} as data.image-size.")
        count = arguments.pop("num_classes")
        return DETECTOR, {
            "num_classes": count,
            "backbone": backbone,
            "arguments": arguments,
            "strides": strides,
        }

    @property
    def output_shape(self) -> tuple[int, ...]:
        """For each place, a logit for each class, four distances and the centredness."""
        return (sum(self._places), len(self.spec.classes) + 5)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of the focal loss, the generalised IoU loss and the loss of the centredness."""
        true = []
        for target in targets:
            boxes = target[target[:, LABEL] != PADDING]
            true.append({"boxes": boxes[:, CORNERS] * self.spec.image_size, "labels": boxes[:, LABEL].long()})
        anchors = [self._anchors.to(outputs.device)] * len(outputs)
        losses = self._fcos.compute_loss(true, self._by_name(outputs), anchors, self._places)
        return torch.stack(list(losses.values())).sum()

    def predict(self, outputs: Tensor) -> Tensor:
        """Return each image's boxes, from the surest down."""
        by_level = {name: each.split(self._places, 1) for name, each in self._by_name(outputs).items()}
        anchors = [self._anchors.to(outputs.device).split(self._places)] * len(outputs)
        predicted = outputs.new_zeros(len(outputs), MAX_BOXES, 6)
        predicted[:, :, LABEL] = PADDING
        all_found = self._fcos.postprocess_detections(by_level, anchors, [self.spec.sides] * len(outputs))
        for rows, found in zip(predicted, all_found, strict=True):
            boxes = torch.column_stack(
                [found["boxes"] / self.spec.image_size, found["labels"], found["scores"]]
            )
            boxes = boxes[(boxes[:, 2:4] > boxes[:, :2]).all(1)]
            rows[: len(boxes)] = boxes
        return predicted

    def logits(self, outputs: Tensor) -> Tensor:
        """Return 0 for a class's absence at a place, and its logit for its presence."""
        present = outputs[:, :, : len(self.spec.classes)].flatten(1)
        return torch.stack([torch.zeros_like(present), present], dim=2)

    def truth(self, targets: Tensor) -> Tensor:
        """Return whether each place is one at which FCOS is taught to find a box of each class."""
        anchors = self._anchors.to(targets.device)
        places, strides = (anchors[:, None, :2] + anchors[:, None, 2:]) / 2, anchors[:, 2:3] - anchors[:, :1]
        shortest, longest = 4 * strides, 8 * strides  # the reach of the boxes that a feature map is for
        shortest[: self._places[0]], longest[-self._places[-1] :] = 0, torch.inf
        truth = targets.new_zeros(len(targets), len(anchors), len(self.spec.classes), dtype=torch.long)
        for rows, target in zip(truth, targets, strict=True):
            boxes = target[target[:, LABEL] != PADDING]
            start, end = (boxes[:, CORNERS] * self.spec.image_size).split(2, dim=1)
            distances = torch.cat([places - start, end - places], dim=2)
            is_central = (places - (start + end) / 2).abs().amax(
                2
            ) < self._fcos.center_sampling_radius * strides
            suits_map = (shortest < distances.amax(2)) & (distances.amax(2) < longest)
            place, box = (is_central & suits_map & (distances.amin(2) > 0)).nonzero(as_tuple=True)
            rows[place, boxes[box, LABEL].long()] = 1
        return truth.flatten(1)

    def warp(self, targets: Tensor, matrices: Tensor) -> Tensor:
        """Return the upright boxes around the moved `targets`. One that has left the image is dropped."""
        corners = 2 * targets[:, :, [[0, 1], [2, 1], [0, 3], [2, 3]]] - 1
        # The matrices lead from a new place to the old one.
        inverses = matrices[:, None, :, :2].inverse().transpose(2, 3)
        moved = (((corners - matrices[:, None, None, :, 2]) @ inverses + 1) / 2).clamp(0, 1)
        start, end = moved.amin(2), moved.amax(2)
        labels = targets[:, :, LABEL].where((end > start).all(2), PADDING)
        return torch.cat([start, end, labels[:, :, None]], dim=2)

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return each place's confidence in each class, and its box. Overlapping boxes are not suppressed."""
        logits, distances, centredness = self._by_name(outputs).values()
        anchors = self._anchors
        places, strides = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2:3] - anchors[:, :1]
        edges = torch.cat(
            [places - strides * distances[..., :2], places + strides * distances[..., 2:]], dim=2
        )
        return {
            "confidences": (logits.sigmoid() * centredness.sigmoid()).sqrt(),
            "boxes": (edges / self.spec.image_size).clamp(0, 1),
            "outputs": outputs,
        }

    def _by_name(self, outputs: Tensor) -> dict[str, Tensor]:
        parts = outputs.split([len(self.spec.classes), 4, 1], dim=2)
        return dict(zip(("cls_logits", "bbox_regression", "bbox_ctrness"), parts, strict=True))

    @cached_property
    def _places(self) -> list[int]:
        """The number of places on each feature map."""
        return [(self.spec.image_size // stride) ** 2 for stride in self.spec.arguments["strides"]]

    @cached_property
    def _anchors(self) -> Tensor:
        """A square around each place, whose side is the stride of its feature map."""
        size = self.spec.image_size
        maps = [torch.empty(0, size // stride, size // stride) for stride in self.spec.arguments["strides"]]
        anchors: Tensor = self._fcos.anchor_generator(
            ImageList(torch.empty(0, size, size), [(size, size)]), maps
        )[0]
        return anchors

    @cached_property
    def _fcos(self) -> Any:
        """An FCOS with no weights, which lends its loss and its choice of boxes."""
        sizes = tuple((stride,) for stride in self.spec.arguments["strides"])
        backbone: Any = nn.Identity()
        backbone.out_channels = 0
        with torch.device("meta"):
            head = FCOSHead(1, 1, len(self.spec.classes), num_convs=0)
        return FCOS(
            backbone,
            len(self.spec.classes),
            anchor_generator=AnchorGenerator(sizes, ((1.0,),) * len(sizes)),
            head=head,
            score_thresh=LEAST_CONFIDENCE,
            nms_thresh=MOST_OVERLAP,
            detections_per_img=MAX_BOXES,
        )
