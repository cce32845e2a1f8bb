"""Trains and predicts masks, with MONAI's network and loss."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor, nn
from torch.nn import functional

from iff_fcu_app.core.config import UNET, Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.model_spec import MONAI_UNET
from iff_fcu_app.ml.ridge_model import grid_side
from iff_fcu_app.ml.tasks.objective import Network, Objective

WIDTHS = (16, 32, 64, 128, 256)  # of the U-Net's levels
SMALLEST_MAP = 4  # the U-Net halves the shortest side down to this


class SegmentationObjective(Objective):
    """Each pixel is a unit, and the background and the classes are its choices."""

    @classmethod
    def network(cls, settings: Settings, classes: Sequence[str]) -> Network:
        """Return a U-Net, a user's own network, or a frozen backbone."""
        name, (*sides, channels) = settings.model.name, settings.data.shape
        if ":" in name or settings.model.freeze:
            return super().network(settings, ("background", *classes))
        if name != UNET:
            raise InputError(f"'{name}' gives no masks. Choose {UNET}, or your own as module:function.")
        halvings = min(len(WIDTHS) - 1, (min(sides) // SMALLEST_MAP).bit_length() - 1)
        if any(side % 2**halvings for side in sides):
            key = "volume-size" if settings.data.volume_size else "image-size"
            raise InputError(
                f"The {UNET} halves each side {halvings} times. Give data.{key} multiples of {2**halvings}."
            )
        return MONAI_UNET, {
            "spatial_dims": len(sides),
            "in_channels": channels,
            "out_channels": 1 + len(classes),
            "channels": list(WIDTHS[: halvings + 1]),
            "strides": [2] * halvings,
            "num_res_units": 1,
            "act": "relu",
            "norm": "batch",  # instance norm would give all images the same pooled features
        }

    @property
    def output_shape(self) -> tuple[int, ...]:
        """A map for the background, and one for each class."""
        return (1 + len(self.spec.classes), *self.spec.sides)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of the Dice loss and the cross-entropy."""
        loss: Tensor = self._loss(outputs.contiguous(), targets[:, None].long())
        return loss

    @cached_property
    def _loss(self) -> nn.Module:
        from monai.losses.dice import DiceCELoss

        # Over the whole batch, since an image without a class would have no gradient from its Dice.
        return DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)

    def predict(self, outputs: Tensor) -> Tensor:
        """Return each pixel's probabilities."""
        return outputs.softmax(1)

    def logits(self, outputs: Tensor) -> Tensor:
        """Return each pixel's logits."""
        return outputs.flatten(2).transpose(1, 2)

    def truth(self, targets: Tensor) -> Tensor:
        """Return each pixel's value in the masks `targets`."""
        return targets.flatten(1).long()

    def wanted_outputs(self, targets: Tensor) -> Tensor:
        """Return the share that the background and each class have of each place of a dense head's grid."""
        maps = functional.one_hot(targets.long(), 1 + len(self.spec.classes)).movedim(-1, 1).float()
        return (
            functional.adaptive_avg_pool2d(maps, grid_side(self.spec.image_size)).flatten(2).transpose(1, 2)
        )

    def warp(self, targets: Tensor, matrices: Tensor) -> Tensor:
        """Return the masks `targets`, moved. What comes in from outside is background."""
        masks = targets[:, None].to(matrices.dtype)
        grid = functional.affine_grid(matrices, list(masks.shape), align_corners=False)
        return functional.grid_sample(masks, grid, "nearest", align_corners=False)[:, 0].to(targets.dtype)
