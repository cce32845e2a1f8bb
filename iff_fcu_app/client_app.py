"""Flower's entry point at a site: hands each message to the NumPyClient that it names."""

import gc
import logging
import sys
from functools import partial
from importlib import import_module
from operator import attrgetter
from queue import Empty, SimpleQueue
from threading import Thread
from types import ModuleType
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from iff_fcu_app.core.errors import IffFcuError, InputError, JobError
from iff_fcu_app.core.messages import (
    MODEL,
    SILENT,
    CallHeader,
    Reply,
    code_of,
    header_of,
    pack_failure,
    pack_reply,
    seat_of,
    unpack_call,
)
from iff_fcu_app.core.plugins import folder_of, look_in, where_in_user_code
from iff_fcu_app.runtime import node
from iff_fcu_app.runtime.resources import Resources

app = ClientApp()


def answer(message: Message, context: Context) -> Message:
    if _is_simulated(context):
        return _reply_to(message, context)
    # A SuperNode takes no other message until this one is answered. The thread ends with the process.
    replies = SimpleQueue[Message]()
    Thread(target=lambda: replies.put(_reply_to(message, context)), daemon=True).start()
    try:
        return replies.get(timeout=header_of(message).settings.compute.timeout)
    except Empty:
        return pack_failure("It gave up at compute.timeout.", message, SILENT)


for register in (app.query, app.train, app.evaluate):
    register()(answer)


def _is_simulated(context: Context) -> bool:
    return context.node_config.keys() == {"partition-id", "num-partitions"}


def _reply_to(message: Message, context: Context) -> Message:
    try:
        return pack_reply(_call_client(message, context), message)
    except IffFcuError as error:
        if _is_simulated(context):
            return pack_failure(str(error), message, code_of(error))
        logging.getLogger("flwr").error("%s", error)
        return pack_failure(error.redacted, message, code_of(error))
    except Exception as error:
        logging.getLogger("flwr").exception("A client failed")
        text = (
            error.strerror if isinstance(error, OSError) and not _is_simulated(context) else error
        )  # no path
        return pack_failure(f"{type(error).__name__}{where_in_user_code(error)}: {text}", message)


def _call_client(message: Message, context: Context) -> Reply:
    header, config, arrays = unpack_call(message)
    host = (node.simulated if _is_simulated(context) else node.deployed)(context, header)
    header = header.model_copy(update={"settings": host.settings})
    record = host.prepared.records.get(own := header.part or host.name)
    if record and header.digest not in (None, record.digest):
        raise JobError("Its data is not what the job began with. Restore it, and repeat the command.")
    open_site = partial(host.open, own) if record else None
    _take_idle_cores(message)
    client = _client_class(header)(host.name, host.prepared.names, open_site, header, arrays)
    if message.metadata.message_type == "query":
        return Reply(client.get_properties(config))
    names = sorted(arrays[MODEL])
    parameters = [arrays[MODEL][name] for name in names]
    if message.metadata.message_type == "evaluate":
        _, examples, metrics = client.evaluate(parameters, config)
        return Reply(metrics, examples)
    parameters, examples, metrics = client.fit(parameters, config)
    return Reply(metrics, examples, dict(zip(names, parameters, strict=True)))


def _take_idle_cores(message: Message) -> None:
    if (resources := Resources.of_job()) and resources.cores:
        threads = resources.threads_of(*seat_of(message), even=message.metadata.message_type == "train")
        _imported("torch").set_num_threads(threads)


def _imported(module: str) -> ModuleType:
    """PyTorch's import makes a million objects, none of them garbage, so the collector is spared them."""
    if module in sys.modules:
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _client_class(header: CallHeader) -> Any:
    for users in (header.settings.unlearn.method, header.settings.train.strategy):
        look_in(folder_of(users))
    module, _, kind = header.client.partition(":")  # which may be no identifier, as in my-method
    try:
        return attrgetter(kind)(_imported(module))
    except ModuleNotFoundError as error:
        place = "the code-path of its node config" if header.settings.deployed else "every Ray node"
        raise InputError(f"It lacks the module '{error.name}'. Install that, or put it in {place}.") from None
