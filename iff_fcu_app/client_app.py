"""Flower's entry point at a site, simulated or real."""

import os
from functools import lru_cache
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from iff_fcu_app.core.messages import SILENT, CallHeader, header_of, pack_failure
from iff_fcu_app.data.sites import PREPARED_VARIABLE, PreparedSites
from iff_fcu_app.runtime import node
from iff_fcu_app.runtime.message_handler import handle_message

app = ClientApp()


def answer(message: Message, context: Context) -> Message:
    """Return the reply to `message` of the site that the node of `context` stands for."""
    if node.is_simulated(context):
        return handle_message(message, context, _simulated_host)
    # A SuperNode takes no other message until this one is answered. The thread ends with the process.
    replies = SimpleQueue[Message]()
    Thread(target=lambda: replies.put(handle_message(message, context, node.deployed)), daemon=True).start()
    try:
        return replies.get(timeout=header_of(message).settings.compute.timeout)
    except Empty:
        return pack_failure("It gave up at compute.timeout.", message, SILENT)


for register in (app.query, app.train, app.evaluate):
    register()(answer)


def _simulated_host(context: Context, header: CallHeader) -> node.Host:
    return _sites_of_run(context.run_id).host(context, header)


@lru_cache(maxsize=1)
def _sites_of_run(run_id: int) -> node.SimulatedSites:
    """A Ray worker answers many messages of one run, and keeps its sites between them."""
    path = os.environ.get(PREPARED_VARIABLE)
    return node.SimulatedSites(PreparedSites.model_validate_json(Path(path).read_bytes()) if path else None)
