"""IFF-FCU's mixup and its model-contrastive loss."""

import math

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
    """With probability p, lam * forget + (1 - lam) * retain. The coin and lam are drawn per sample.

    `strength` scales the retain image's share.
    """
    lam = np.where(random.random(len(forget)) < p, random.beta(alpha, alpha, len(forget)), 1.0)
    return retain.lerp(forget, per_sample(lam + (1 - strength) * (1 - lam), forget))


def cosines(z: Tensor, z_trained: Tensor, z_downgraded: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's similarity to the trained and to the downgraded model, in at least fp32."""
    z = z if z.dtype.itemsize >= 4 else z.float()
    return (
        functional.cosine_similarity(z, z_trained.to(z.dtype)),
        functional.cosine_similarity(z, z_downgraded.to(z.dtype)),
    )


def fusion_loss(to_trained: Tensor, to_downgraded: Tensor, tau: float) -> Tensor:
    """-log softmax of the two similarities over tau, with the downgraded model as the positive."""
    return functional.softplus((to_trained - to_downgraded) / tau).mean()


def unlikelihood_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """-log(1 - p), where p is the probability of the trained model's answer."""
    others = logits.scatter(1, answers[:, None], -math.inf)
    return (logits.logsumexp(1) - others.logsumexp(1)).mean()
