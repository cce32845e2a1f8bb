"""Passes a call to train through the mods in `train.mods`, at a site."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod.utils import make_ffn

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.messages import (
    ARRAYS,
    CONFIG,
    Reply,
    Scalars,
    pack_reply,
    to_record,
    to_weights,
    unpack_reply,
)
from iff_fcu_app.core.mods import build_mods
from iff_fcu_app.core.weights import Weights, floating, in_dtypes_of

Train = Callable[[Scalars, Weights], Reply]


def train_with_mods(
    train: Train, config: Scalars, model: Weights, settings: Settings, call: Message, context: Context
) -> Reply:
    """Return the reply of `train` as the mods leave it.

    The mods get what Flower's own expect: one config, and one record with the model's floating-point arrays.

    Args:
        train: Takes a config and a model, and has the client train.
        config: The call's config.
        model: The call's model.
        settings: The job's settings at this site.
        call: The server's call.
        context: The node's context.
    """
    own_reply = Reply({}, weights=model)

    def innermost(message: Message, context: Context) -> Message:
        nonlocal own_reply
        content = message.content
        own_reply = train(
            cast(Scalars, dict(content[CONFIG])), model | to_weights(content.array_records[ARRAYS])
        )
        return pack_reply(Reply(own_reply.metrics, own_reply.examples, floating(own_reply.weights)), message)

    message = copy.copy(call)
    message.content = RecordDict({ARRAYS: to_record(floating(model)), CONFIG: ConfigRecord(dict(config))})
    before = np.random.get_state()
    # Flower's noise comes from this generator. A server that knew its seed could take the noise out again.
    np.random.seed(None if settings.deployed else int(config["seed"]))
    try:
        answer = make_ffn(innermost, build_mods(settings))(message, context)
    finally:
        np.random.set_state(before)
    if answer.has_error():
        raise JobError(f"A mod has refused: {answer.error.reason}")

    reply = unpack_reply(answer)
    weights = in_dtypes_of(model, own_reply.weights | reply.weights)
    for name, array in weights.items():
        if name.endswith("running_var"):  # noise can make it negative
            weights[name] = np.abs(array)
    return replace(own_reply, metrics=reply.metrics, examples=reply.examples, weights=weights)
