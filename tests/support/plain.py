"""Federated training as a plain PyTorch loop. It shares only the data, the seeds and the batch order."""

import copy
import json
import math

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from torch.nn import functional

from benchmarks import baseline
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.ml.batches import balanced_rows, shuffled_rows


def load(run, file="model.safetensors"):
    spec = json.loads((run / "model.json").read_text())
    model = timm.create_model(spec["architecture"], **spec["arguments"])
    model.load_state_dict(load_file(run / file))
    return model.to(memory_format=torch.channels_last)


def normalise(run, pixels):
    spec = json.loads((run / "model.json").read_text())
    images = (torch.tensor(np.array(pixels)) / 255 - torch.tensor(spec["mean"])) / torch.tensor(spec["std"])
    return images.permute(0, 3, 1, 2)


def fedavg(run, settings, sites, mu=0):
    """`mu` is FedProx's."""
    train, model = settings.train, load(run, "initial.safetensors")
    for number in range(train.rounds):
        decay = (1 + math.cos(math.pi * number / train.rounds)) / 2 if train.schedule == "cosine" else 1
        if train.schedule == "step":
            decay = train.step_factor ** (number // train.step_rounds)
        draws = {
            site.name: derive_seed(settings.seed, "train", "sample", number + 1, site.name) for site in sites
        }
        chosen = sorted(draws, key=draws.get)[: round(train.fraction * len(sites))]
        sampled = [site for site in sites if site.name in chosen]
        shares = [1 if train.weighting == "equal" else len(site.train) for site in sampled]
        states = []
        for site in sampled:
            local = copy.deepcopy(model).train()
            optimiser = torch.optim.Adam(local.parameters(), train.learning_rate * decay, fused=True)
            if train.optimiser == "sgd":
                rate, weight_decay = train.learning_rate * decay, train.weight_decay
                optimiser = torch.optim.SGD(
                    local.parameters(), rate, train.momentum, weight_decay=weight_decay
                )
            batches = len(range(0, len(site.train), train.batch_size))
            random = np.random.default_rng(derive_seed(settings.seed, "train", number + 1, site.name))
            order = shuffled_rows(len(site.train), train.batch_size, random)
            if train.balance:
                order = balanced_rows(site.train.labels, train.balance, train.batch_size, random)
            for _ in range(int(train.local_epochs * batches) or train.local_steps):
                rows = next(order)
                logits = local(normalise(run, site.train.images[rows]))
                optimiser.zero_grad()
                functional.cross_entropy(logits, torch.tensor(site.train.labels[rows])).backward()
                for own, common in zip(local.parameters(), model.parameters(), strict=True):
                    own.grad += mu * (own.data - common.data)
                optimiser.step()
            states.append(local.state_dict())
        for name, tensor in model.state_dict().items():
            mean = sum(
                s[name].double() * (share / sum(shares)) for s, share in zip(states, shares, strict=True)
            )
            tensor.copy_(mean if tensor.is_floating_point() else mean.round())
    return model


def fuse(weight, trained, ratio):
    """FGMP of one kernel, by the benchmarks' NumPy code."""
    layers = [torch.nn.Conv2d(1, 1, 1) for _ in range(2)]
    for layer, tensor in zip(layers, (weight, trained), strict=True):
        layer.weight.data = tensor.detach()
    return baseline.fgmp(*layers, ratio).weight.data


def assert_same_model(run, model):
    torch.testing.assert_close(
        load_file(run / "model.safetensors"), dict(model.state_dict()), atol=1e-6, rtol=0
    )
