"""Builds timm models, and moves weights in and out of them."""

import difflib
from collections.abc import Sequence
from typing import Any

import timm
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from iff_fcu_app.config import SMALL_RESNET, Settings
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.errors import InputError

SMALL_RESNET_SHAPE = {"layers": [1, 1, 1, 1], "channels": [64, 64, 96, 128]}


def describe_model(settings: Settings, classes: Sequence[str]) -> ModelSpec:
    name, size = settings.model.name, settings.data.image_size
    architecture = "resnet18" if name == SMALL_RESNET else name
    config = _timm_config(architecture)
    if settings.model.pretrained and (name == SMALL_RESNET or not config.has_weights):
        raise InputError(
            f"'{name}' has no pretrained weights. Set model.pretrained=false, "
            "or choose a timm model that has some, such as resnet18.a1_in1k."
        )
    arguments: dict[str, Any] = {"num_classes": len(classes)}
    if name == SMALL_RESNET:
        arguments |= SMALL_RESNET_SHAPE
    if config.fixed_input_size and config.input_size[1:] != (size, size):
        arguments["img_size"] = size
    return ModelSpec(
        architecture=architecture,
        arguments=arguments,
        classes=tuple(classes),
        image_size=size,
        mean=config.mean,
        std=config.std,
    )


def _timm_config(name: str) -> Any:
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name.lower(), [SMALL_RESNET, *timm.list_models()], n=5)
        raise InputError(
            f"Unknown model '{name}'. Choose {SMALL_RESNET} or a name from timm.list_models(), "
            f"such as {', '.join(nearest or ['resnet18', 'densenet121'])}."
        )
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        choices = ", ".join([name.partition(".")[0], *tagged])
        raise InputError(f"Unknown weights tag in model '{name}'. Choose from: {choices}.") from None


def initial_weights(spec: ModelSpec, *, pretrained: bool, seed: int) -> Weights:
    """The weights before any training. Also proves that the model runs at the image size."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "initial"))
        try:
            model = timm.create_model(spec.architecture, pretrained=pretrained, **spec.arguments)
            with torch.no_grad():
                features(model.eval(), torch.zeros(2, 3, spec.image_size, spec.image_size))
        except OSError as error:
            raise InputError(
                f"Cannot get the pretrained weights of '{spec.architecture}' from the Hugging Face Hub or "
                f"its cache ({type(error).__name__}). Connect once, or set model.pretrained=false."
            ) from None
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            raise InputError(
                f"Model '{spec.architecture}' does not run at data.image-size = {spec.image_size} "
                f"({error}). Use the size that it was designed for, or another model."
            ) from None
    return get_weights(model)


def build_model(spec: ModelSpec, weights: Weights | list[NDArray[Any]]) -> nn.Module:
    """A list holds the arrays sorted by name, as a NumPyClient gets them."""
    model: nn.Module = timm.create_model(spec.architecture, **spec.arguments)
    if isinstance(weights, list):
        weights = dict(zip(sorted(model.state_dict()), weights, strict=True))
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return model


def get_weights(model: nn.Module) -> Weights:
    # The copy also undoes channels-last, which safetensors would write in the wrong order.
    return {name: tensor.cpu().numpy().copy(order="C") for name, tensor in model.state_dict().items()}


def features(model: Any, images: Tensor) -> Tensor:
    """The pooled features that feed the classifier."""
    pooled: Tensor = model.forward_head(model.forward_features(images), pre_logits=True)
    return pooled
