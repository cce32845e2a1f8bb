"""Flower's entry point at a site, simulated or real."""

import os
from functools import lru_cache
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from iff_fcu_app.core.messages import SILENT, CallHeader, header_of, pack_failure
from iff_fcu_app.data.sites import PREPARED_VARIABLE, PreparedSites
from iff_fcu_app.runtime import node
from iff_fcu_app.runtime.message_handler import answer_from_records, handle_message

app = ClientApp()


def answer(message: Message, context: Context) -> Message:
    """Return the reply to `message` of the site that the node of `context` stands for."""
    if node.is_simulated(context):
        return handle_message(message, context, _simulated_host)
    # A SuperNode takes no other message until this one is answered, so the work runs in a thread, for which
    # the wait has a limit. The thread ends with the process.
    replies: SimpleQueue[Message] = SimpleQueue()

    def work() -> None:
        replies.put(handle_message(message, context, node.deployed))

    Thread(target=work, daemon=True).start()
    try:
        return replies.get(timeout=header_of(message).settings.compute.timeout)
    except Empty:
        return pack_failure("It gave up at compute.timeout.", message, SILENT)


# One function answers all three types of message.
app.query()(answer)
app.train()(answer)
app.evaluate()(answer)
app.query("purge")(answer_from_records)
app.query("filed")(answer_from_records)


@app.query("nodes")
def count_nodes(message: Message, context: Context) -> Message:
    """Answer `message` with the number of nodes in the simulation that the node of `context` belongs to."""
    if not node.is_simulated(context):
        return pack_failure("It is a real node.", message)
    count = MetricRecord({"count": int(context.node_config["num-partitions"])})
    return Message(RecordDict({"nodes": count}), reply_to=message)


def _simulated_host(context: Context, header: CallHeader) -> node.Host:
    return _sites_of_run(context.run_id).host(context, header)


@lru_cache(maxsize=1)
def _sites_of_run(run_id: int) -> node.SimulatedSites:
    """Return the sites of Flower's run. A Ray worker answers many messages, and keeps them in between."""
    from_launcher = None
    if path := os.environ.get(PREPARED_VARIABLE):
        from_launcher = PreparedSites.model_validate_json(Path(path).read_bytes())
    return node.SimulatedSites(from_launcher)
