"""IFF-FCU's mixup and its loss. `step.py` puts them together into one step at the leaving site.

The paper's loss is `fusion_loss`. It moves an image's features away from those of the trained model, and
towards those of the downgraded model, which is a model that never saw any site's data.
"""

import numpy as np
from torch import Tensor
from torch.nn import functional

from iff_fcu_app.ml.augment import per_sample


def mixup(
    forget: Tensor,
    retain: Tensor,
    *,
    alpha: float,
    p: float,
    random: np.random.Generator,
    strength: float = 1,
) -> Tensor:
    """Return a batch in which some images are replaced by lam * forget + (1 - lam) * retain.

    Whether to blend, and lam, are drawn for each image.

    Args:
        forget: The images to forget.
        retain: One mixup sample for each of those images.
        alpha: The parameter of Beta(alpha, alpha), from which lam is drawn.
        p: The probability that an image is blended.
        random: Makes both draws.
        strength: A factor on the mixup sample's share, 1 - lam.
    """
    is_blended = random.random(len(forget)) < p
    lam = np.where(is_blended, random.beta(alpha, alpha, len(forget)), 1.0)
    forget_share = lam + (1 - strength) * (1 - lam)
    return retain.lerp(forget, per_sample(forget_share, forget))


def cosines(z: Tensor, z_trained: Tensor, z_downgraded: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's cosine similarity to the trained model, and that to the downgraded model.

    Args:
        z: The features under the model that unlearns. They are compared in at least fp32.
        z_trained: The features of the same images under the trained model.
        z_downgraded: Their features under the downgraded model.
    """
    if z.dtype.itemsize < 4:
        z = z.float()
    return (
        functional.cosine_similarity(z, z_trained.to(z.dtype)),
        functional.cosine_similarity(z, z_downgraded.to(z.dtype)),
    )


def fusion_loss(to_trained: Tensor, to_downgraded: Tensor, tau: float) -> Tensor:
    """Return IFF-FCU's model-contrastive loss, which pulls the features towards the downgraded model's.

    It is the mean of -log softmax over the two similarities, with the downgraded model as the positive.

    Args:
        to_trained: Each image's cosine similarity to the trained model.
        to_downgraded: Each image's cosine similarity to the downgraded model.
        tau: The temperature, by which the similarities are divided.
    """
    return functional.softplus((to_trained - to_downgraded) / tau).mean()
