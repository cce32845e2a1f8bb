"""Metrics of your own. A site calls each with a model's logits for its images, and their true labels.

iff-fcu compare RUN --site site-1 --method fcu --metric examples/metrics.py:entropy
"""

import torch
from torch import Tensor


def entropy(logits: Tensor, labels: Tensor) -> float:
    """Return the mean entropy of the answers, in nats."""
    return float(torch.distributions.Categorical(logits=logits).entropy().mean())
