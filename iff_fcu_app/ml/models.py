"""Builds timm's models, a task's or the user's, and moves weights in and out of them."""

import difflib
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from pkgutil import resolve_name
from typing import Any

import timm
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from iff_fcu_app.core.config import SMALL_RESNET, Settings, short_name
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.model_spec import BUILT_IN, DETECTOR, RIDGE_MODEL, ModelSpec
from iff_fcu_app.core.plugins import add_import_path, explaining_errors
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.ml import custom_model
from iff_fcu_app.ml.features import features
from iff_fcu_app.ml.model_copies import ModelCopier
from iff_fcu_app.ml.ridge_model import RidgeModel
from iff_fcu_app.ml.tasks.objective import Objective, objective_class

MAX_MODEL_BYTES = 2**30


def describe_model(settings: Settings, classes: Sequence[str]) -> ModelSpec:
    """Return the architecture and the preprocessing of the model that `settings` name, for these `classes`.

    Raises:
        InputError: The model is unknown, or lacks the pretrained weights that the settings ask for.
    """
    name, data = settings.model.name, settings.data
    add_import_path(settings.model.path)
    task = find_task(data.task)
    architecture, arguments = objective_class(task).network(settings, classes)
    timm_name = arguments["backbone"] if architecture == DETECTOR else architecture
    config = timm.models.PretrainedCfg() if ":" in timm_name else _timm_config(timm_name)
    if settings.model.pretrained and (name == SMALL_RESNET or not config.has_weights):
        raise InputError(
            f"'{name}' has no pretrained weights. Set model.pretrained=false, "
            "or choose a timm model that has some, such as resnet18.a1_in1k."
        )
    if config.fixed_input_size and config.input_size[1:] != data.shape[:2]:
        arguments.get("arguments", arguments)["img_size"] = data.image_size
    if settings.model.freeze:
        arguments = {
            "num_classes": arguments["num_classes"],
            "backbone": architecture,
            # timm builds no classifier for 0 classes.
            "arguments": arguments if ":" in name else arguments | {"num_classes": 0},
            "image_size": data.image_size,
            "layers": list(settings.model.layers),
            "random_features": settings.model.random_features,
            **({"dense": True} if task.annotation == "mask" else {}),
        }
        architecture = RIDGE_MODEL
    mean, std = settings.model.mean or config.mean, settings.model.std or config.std
    if data.volume_size:
        mean, std = (0.5,) * data.channels, (0.25,) * data.channels
    return ModelSpec(
        architecture=architecture,
        arguments=arguments,
        classes=tuple(classes),
        image_size=data.image_size,
        mean=mean,
        std=std,
        dicom=data.dicom,
        task=short_name(data.task),
        volume_size=data.volume_size,
        spacing=data.spacing,
    )


def objective_of(spec: ModelSpec) -> Objective:
    """Return the objective of the model in `spec`. A user's task must be on the import path."""
    return objective_class(find_task(spec.task))(spec)


def _timm_config(name: str) -> Any:
    """Return timm's pretrained config for the model `name`, which has its input size and normalisation."""
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name.lower(), [SMALL_RESNET, *timm.list_models()], n=5)
        raise InputError(
            f"Unknown model '{name}'. Choose {SMALL_RESNET}, your own as module:function, or a name from "
            f"timm.list_models(), such as {', '.join(nearest or ['resnet18', 'densenet121'])}."
        )
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        untagged = name.partition(".")[0]
        choices = ", ".join([untagged, *timm.list_pretrained(f"{untagged}.*")])
        raise InputError(f"Unknown weights tag in model '{name}'. Choose from: {choices}.") from None


def initial_weights(spec: ModelSpec, *, pretrained: bool, seed: int) -> Weights:
    """Return a model's weights from before any training, and check that it runs at the image size.

    Args:
        spec: The model's architecture.
        pretrained: Whether to load timm's pretrained weights, which may need a download.
        seed: Decides the random weights. PyTorch's own random state does not change.

    Raises:
        InputError: The model cannot be built, does not run, or is too large.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "initial"))
        model = _checked_custom_model(spec) if spec.is_own else _checked_model(spec, pretrained)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    if size > MAX_MODEL_BYTES:
        raise InputError(
            f"Model '{spec.backbone.architecture}' has {size / 2**30:.1f} GiB of weights, over the limit of "
            "1 GiB. Choose a smaller one."
        )
    return get_weights(model)


def _checked_model(spec: ModelSpec, pretrained: bool) -> nn.Module:
    """Build one of timm's models or a task's, and check that it runs on images of the size in `spec`."""
    name = spec.arguments.get("backbone", spec.architecture)
    try:
        if spec.frozen:
            return RidgeModel(**spec.arguments, pretrained=pretrained)
        model = _from_library(
            spec.architecture, spec.arguments | ({"pretrained": True} if pretrained else {})
        )
        with torch.no_grad():
            features(model.eval(), torch.zeros(2, *spec.shape))
            _check_outputs(spec, model(torch.zeros(2, *spec.shape)))
    except OSError as error:
        raise InputError(
            f"Cannot get the pretrained weights of '{name}' from the Hugging Face Hub or "
            f"its cache ({type(error).__name__}). Connect once, or set model.pretrained=false."
        ) from None
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise InputError(
            f"Model '{name}' does not run at data.image-size = {spec.image_size} "
            f"({error}). Use the size that it was designed for, or another model."
        ) from None
    return model


def _from_library(architecture: str, arguments: dict[str, Any]) -> nn.Module:
    """Return a new model of timm's, or one of the tasks' networks."""
    if architecture in BUILT_IN:
        model: nn.Module = resolve_name(architecture)(**arguments)
        return model
    return timm.create_model(architecture, **arguments)


def _checked_custom_model(spec: ModelSpec) -> nn.Module:
    """Build the user's model, and check that it gives the outputs of its task and has trainable features."""
    if spec.frozen:
        return _checked_custom_backbone(spec)
    model = custom_model.create(spec.architecture, spec.arguments)
    images = torch.zeros(2, *spec.shape)
    with _explaining_run(spec):
        _check_outputs(spec, model.eval()(images))
        has_trainable_features = features(model, images).requires_grad
        # This runs on a second model, since train mode moves BatchNorm's statistics.
        _check_outputs(spec, custom_model.create(spec.architecture, spec.arguments).train()(images))
    if not has_trainable_features:
        raise InputError(
            f"{spec.architecture} has no trainable layer below its classifier, so its features cannot "
            "unlearn. Add or unfreeze one."
        )
    return model


def _checked_custom_backbone(spec: ModelSpec) -> nn.Module:
    """Build a frozen model around the user's, and check that its features are those below a classifier."""
    with _explaining_run(spec.backbone), torch.no_grad():
        model = RidgeModel(**spec.arguments)
        if not model.dense:
            _check_outputs(spec.backbone, model.backbone(torch.zeros(2, *spec.shape)))
        model.check_unchanged()
    return model


def _explaining_run(spec: ModelSpec) -> AbstractContextManager[None]:
    shape = (2, *spec.shape)
    action = f"Running {spec.architecture} on a batch of shape {shape}"
    taken = "volumes of data.volume-size" if spec.volume_size else "RGB images of data.image-size"
    return explaining_errors(action, f"It must take {taken}.")


def _check_outputs(spec: ModelSpec, output: object) -> None:
    """Raise an InputError unless a model's `output` for two images has the shape that its task needs."""
    wanted = (2, *objective_of(spec).output_shape)
    found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if found != wanted:
        background = "the background and " if wanted[1] > len(spec.classes) else ""
        raise InputError(
            f"{spec.architecture} returns {found} for two images. It must return one tensor of shape "
            f"{wanted}: a logit for {background}each of the classes {abridged(spec.classes)}."
        )


def build_model(spec: ModelSpec, weights: Weights | list[NDArray[Any]]) -> nn.Module:
    """Return a new model on the CPU, with the given weights.

    Args:
        spec: The model's architecture.
        weights: The arrays by name, or a list of them sorted by name, as a NumPyClient gets them.

    Raises:
        InputError: The weights no longer fit the architecture, because its code has changed.
    """
    model = _create(spec)
    if isinstance(weights, list):
        weights = dict(zip(sorted(model.state_dict()), weights, strict=True))
    try:
        model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    except RuntimeError as error:
        raise InputError(
            f"'{spec.backbone.architecture}' no longer builds the model that the run was trained with. "
            f"Restore its earlier code. {' '.join(str(error).split())[:500]}"
        ) from None
    if isinstance(model, RidgeModel):
        model.check_unchanged()
    return model


def _create(spec: ModelSpec) -> nn.Module:
    """Return a new model of the architecture in `spec`, whose weights are still to be loaded."""
    if spec.frozen:
        return RidgeModel(**spec.arguments)
    if spec.is_own:
        return custom_model.create(spec.architecture, spec.arguments)
    return _template(spec.architecture, json.dumps(spec.arguments)).copy()


@lru_cache(maxsize=1)
def _template(architecture: str, arguments: str) -> ModelCopier:
    """Return a cached model for `_create` to copy. The `arguments` are JSON, so that they can be hashed.

    A worker builds a model for every message, and to copy one is quicker than to draw its weights.
    """
    with torch.random.fork_rng(devices=[]):  # so that a worker's first message draws as its later ones do
        return ModelCopier(_from_library(architecture, json.loads(arguments)))


def patch_size(spec: ModelSpec) -> int:
    """Return the side of the patches into which the model of `spec` cuts its images, or 1 if it does not."""
    size = getattr(getattr(_create(spec.backbone), "patch_embed", None), "patch_size", 1)
    return int(max(size) if isinstance(size, tuple | list) else size)


def trainable_names(spec: ModelSpec) -> list[str]:
    """Return the sorted names of the trainable parameters of `spec`, with every name of a tied one."""
    parameters = _create(spec).named_parameters(remove_duplicate=False)
    return sorted(name for name, parameter in parameters if parameter.requires_grad)


def kernels(model: nn.Module) -> dict[nn.Conv2d | nn.Conv3d | nn.Linear, tuple[str, ...]]:
    """Return the convolutional and linear layers of `model`, each with the names of its kernel.

    A kernel is such a layer's weight. It has several names if it is tied, and none if it is computed from
    other parameters.
    """
    names: defaultdict[int, tuple[str, ...]] = defaultdict(tuple)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)] += (name,)
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear))
    return {layer: names[id(layer.weight)] for layer in layers}


@torch.no_grad()
def kernel_names(spec: ModelSpec) -> list[tuple[str, ...]]:
    """Return the names of each trainable kernel of `spec`, in the order in which the kernels first run."""
    model = _create(spec).eval()
    in_order: list[tuple[str, ...]] = []

    def note_run(names: tuple[str, ...], *_: object) -> None:
        if names not in in_order:
            in_order.append(names)

    for layer, names in kernels(model).items():
        if names and layer.weight.requires_grad:
            layer.register_forward_pre_hook(partial(note_run, names))
    model(torch.zeros(2, *spec.shape))
    return in_order


def get_weights(model: nn.Module) -> Weights:
    """Return a copy of the parameters and buffers of `model`, as NumPy arrays."""
    # The copy also undoes channels-last, which safetensors would write in the wrong order.
    return {name: tensor.cpu().numpy().copy(order="C") for name, tensor in model.state_dict().items()}
