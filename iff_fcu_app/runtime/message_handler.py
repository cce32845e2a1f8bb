"""Answers one message at a site: builds the NumPyClient that the message names, and calls it."""

import gc
import logging
import math
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

from flwr.app import Context, Message

from iff_fcu_app.core.errors import IffFcuError, InputError, JobError
from iff_fcu_app.core.messages import (
    MODEL,
    CallHeader,
    Reply,
    Scalars,
    code_of,
    header_of,
    pack_failure,
    pack_reply,
    packed,
    state_of,
    unpack_call,
    with_records,
)
from iff_fcu_app.core.plugins import add_import_path, folder_of, where_in_user_code
from iff_fcu_app.core.sites import tickets_as_json
from iff_fcu_app.core.store.purge_record import PurgeOrder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.site_purge import purge_site
from iff_fcu_app.data.site_store import SiteStore
from iff_fcu_app.runtime.activity_log import log_activity, log_call, log_reply
from iff_fcu_app.runtime.node import Host, is_simulated, node_config

FindHost = Callable[[Context, CallHeader], Host]


def handle_message(message: Message, context: Context, find_host: FindHost) -> Message:
    """Return a site's reply to a call. A fault becomes an error reply, with no file's name at a real site.

    Args:
        message: The server's call.
        context: The node's context.
        find_host: Finds the site that the node stands for, and its data.
    """
    return _answered(message, context, partial(_call_client, message, context, find_host))


def answer_from_records(message: Message, context: Context) -> Message:
    """Return a real site's reply to a call that needs no data: a purge, or the listing of its requests."""
    return _answered(message, context, partial(_from_records, message, context))


def _answered(message: Message, context: Context, work: Callable[[], Reply]) -> Message:
    """Return the reply that `work` gives. A real site logs the call first, and then its reply."""
    if is_simulated(context):
        return _as_message(message, context, work)
    try:
        state = node_config(context).state
        log_call(state, message)
        reply = _as_message(message, context, work)
        log_reply(state, reply, math.prod(header_of(message).settings.data.shape))
    except InputError as error:
        return pack_failure(error.redacted, message, code_of(error))
    except OSError as error:
        return pack_failure(f"It cannot write its log: {error.strerror}.", message)
    return reply


def _from_records(message: Message, context: Context) -> Reply:
    header, config, _ = unpack_call(message)
    node = node_config(context)
    assert header.site_registry
    if message.metadata.message_type == "query.filed":
        store = SiteStore(node.with_own_folder(header.site_registry).folder)
        return Reply({"filed": tickets_as_json(each.ticket for each in store.filed())})
    order = PurgeOrder.model_validate_json(str(config["order"]))
    order = order.model_copy(update={"site_registry": node.with_own_folder(order.site_registry)})
    if not order.site_registry.run_id:
        raise InputError("The purge names no run.")
    receipt = purge_site(order, node.site)
    log_activity(
        node.state, "purged", run=order.site_registry.run_id, images=receipt.images, bytes=receipt.bytes
    )
    return Reply({"receipt": receipt.model_dump_json()})


def _as_message(message: Message, context: Context, work: Callable[[], Reply]) -> Message:
    try:
        reply = pack_reply(work(), message)
        if not is_simulated(context):
            reply.content = with_records(reply.content, packed)
        return reply
    except IffFcuError as error:
        if is_simulated(context):
            return pack_failure(str(error), message, code_of(error))
        logging.getLogger("flwr").error("%s", error)
        return pack_failure(error.redacted, message, code_of(error))
    except Exception as error:
        logging.getLogger("flwr").exception("A client failed")
        text = str(error)
        if isinstance(error, OSError) and not is_simulated(context):
            text = str(error.strerror)  # without the path
        return pack_failure(f"{type(error).__name__}{where_in_user_code(error)}: {text}", message)


def _call_client(message: Message, context: Context, find_host: FindHost) -> Reply:
    """Build the client that `message` names, and call the method that the message's type stands for."""
    header, config, arrays = unpack_call(message)
    host = find_host(context, header)
    header = header.model_copy(update={"settings": host.settings, "site_registry": host.site_registry})
    addressee = header.part or host.name  # a part answers as a site of its own
    record = host.prepared.records.get(addressee)
    if record and header.digest not in (None, record.digest):
        raise JobError("Its data is not what the job began with. Restore it, and repeat the command.")
    open_site = partial(host.open, addressee, header.phase) if record else None
    client_class = _client_class(header)

    def answer(config: Scalars, arrays: dict[str, Weights]) -> Reply:
        client = client_class(host.name, host.prepared.names, open_site, header, arrays)
        reply: Reply = client._answer(message.metadata.message_type, config, state_of(message))
        return reply

    if not (header.with_mods and header.settings.train.mods):
        return answer(config, arrays)
    from iff_fcu_app.runtime.with_mods import train_with_mods

    def train(config: Scalars, model: Weights) -> Reply:
        return answer(config, arrays | {MODEL: model})

    return train_with_mods(train, config, arrays[MODEL], header.settings, message, context)


def _import_without_gc(module: str) -> ModuleType:
    """Import `module`, with the garbage collector off if that may be the first import of PyTorch.

    PyTorch's import makes a million objects, none of them garbage, so the collector is spared them.
    """
    if "torch" in sys.modules:
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _client_class(header: CallHeader) -> Any:
    """Import the client class that `header` names, which may lie beside the user's method or Strategy."""
    for plugin in (header.settings.unlearn.method, header.settings.train.strategy):
        add_import_path(folder_of(plugin))
    module, _, class_name = header.client.partition(":")  # the module may be no identifier, as in my-method
    try:
        found = attrgetter(class_name)(_import_without_gc(module))
    except ModuleNotFoundError as error:
        place = "the code-path of its node config" if header.settings.deployed else "every Ray node"
        raise InputError(f"It lacks the module '{error.name}'. Install that, or put it in {place}.") from None
    # An approved module can lead to any other through its own imports.
    if not (isinstance(found, type) and issubclass(found, import_module("clients.site").SiteClient)):
        raise InputError(f"{header.client} is no client. Extend iff_fcu_app.extend.TrainClient.")
    return found
