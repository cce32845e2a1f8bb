"""The way that research code does this today: one process, fp32, and the libraries' defaults.

It is not slowed on purpose. The frozen models run without gradients, and nothing is read back within a step.
"""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler
from torchvision import transforms

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Jpegs(Dataset):
    def __init__(self, files: Sequence[Path], labels: Sequence[int], size: int, augment: bool) -> None:
        flips = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()] * augment
        steps = [
            transforms.Resize((size, size)),
            *flips,
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
        self.files, self.labels, self.transform = files, labels, transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.files[row]).convert("RGB")), self.labels[row]


def loader(images: Jpegs, steps: int, batch_size: int, balance: float = 0, workers: int = 0) -> DataLoader:
    chances = np.bincount(images.labels)[images.labels] ** -float(balance)
    sampler = WeightedRandomSampler(chances, steps * batch_size)
    context = "fork" if workers else None
    return DataLoader(
        images, batch_size, sampler=sampler, num_workers=workers, multiprocessing_context=context
    )


def train(model: nn.Module, batches: Iterable[Sequence[Tensor]], rate: float) -> float:
    """Returns the mean loss."""
    device, optimiser = next(model.parameters()).device, torch.optim.Adam(model.parameters(), rate)
    model.train()
    losses = []
    for images, labels in batches:
        loss = functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


@torch.no_grad()
def predict(model: nn.Module, images: Jpegs, batch_size: int) -> list[int]:
    return [label for x, _ in DataLoader(images, batch_size) for label in model.eval()(x).argmax(1).tolist()]


def average(states: Sequence[dict[str, Tensor]], sizes: Sequence[int]) -> dict[str, Tensor]:
    return {
        name: sum(state[name] * (size / sum(sizes)) for state, size in zip(states, sizes, strict=True))
        for name in states[0]
    }


def features(model: nn.Module, images: Tensor) -> Tensor:
    return model.forward_head(model.forward_features(images), pre_logits=True)


def unlearn(
    trained: nn.Module, downgraded: nn.Module, forget: DataLoader, retain: DataLoader, rate: float
) -> tuple[nn.Module, float]:
    """IFF-FCU's local stage at the paper's settings. Returns the model, and the last loss."""
    model, device = copy.deepcopy(trained).train(), next(trained.parameters()).device
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for step, ((own, _), (other, _)) in enumerate(zip(forget, retain, strict=True), 1):
        lam = np.where(np.random.rand(len(own)) < 0.5, np.random.beta(0.2, 0.2, len(own)), 1)
        lam = torch.tensor(lam, dtype=torch.float32).view(-1, 1, 1, 1)
        images = (lam * own + (1 - lam) * other).to(device)
        with torch.no_grad():
            anchors = features(downgraded.eval(), images), features(trained.eval(), images)
        z = features(model, images)
        logits = torch.stack([functional.cosine_similarity(z, anchor) for anchor in anchors], 1) / 0.5
        loss = functional.cross_entropy(logits, torch.zeros(len(z), dtype=torch.long, device=device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 10 == 0 or step == len(forget):
            model.load_state_dict(fgmp(model, trained, 0.7).state_dict())
    return model, loss.item()


@torch.no_grad()
def fgmp(model: nn.Module, trained: nn.Module, ratio: float) -> nn.Module:
    fused = copy.deepcopy(model)
    for layer, original in zip(fused.modules(), trained.modules(), strict=True):
        if isinstance(layer, nn.Conv2d):
            out, into, height, width = layer.weight.shape
            new, old = (
                np.fft.fft2(each.weight.permute(1, 2, 3, 0).reshape(into * height, width * out).cpu().numpy())
                for each in (layer, original)
            )
            low = np.outer(*(np.abs(np.fft.fftfreq(n)) <= ratio / 2 + 1e-12 for n in new.shape))
            matrix = torch.from_numpy(np.fft.ifft2(np.where(low, old, new)).real)
            layer.weight.copy_(matrix.reshape(into, height, width, out).permute(3, 0, 1, 2))
    return fused
