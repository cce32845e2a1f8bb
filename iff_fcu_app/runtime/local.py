"""The local backend: the server and every site take turns in the caller's own process, with no Ray.

The Strategies, the clients and the messages are those of a simulation on Ray, and so are the model's bytes.
"""

import io
import logging
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import IO
from uuid import uuid4

import torch
from flwr.app import Context, Message, RecordDict, UserConfig
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from threadpoolctl import threadpool_limits

from iff_fcu_app.core import events, plugins
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import IffFcuError, JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.jobs.planning.plan import JobName
from iff_fcu_app.runtime.message_handler import handle_message
from iff_fcu_app.runtime.node import SimulatedSites
from iff_fcu_app.runtime.resources import Resources

SERVER_NODE = 1  # the id that Flower gives its SuperLink


class LocalGrid(Grid):
    """A Flower Grid whose nodes answer each message at once, in this process.

    Args:
        nodes: Each node's config, by its id.
        answer: Takes a call and the node's context, and returns the reply.
        run_id: The id that the nodes' contexts give the run.
    """

    def __init__(
        self, nodes: Mapping[int, UserConfig], answer: Callable[[Message, Context], Message], run_id: int = 1
    ) -> None:
        # Flower makes no message without these.
        TaskIdentity.run_id = run_id
        TaskIdentity.node_id = SERVER_NODE
        TaskIdentity.task_id = 1
        self._run = Run.create_empty(run_id)
        self._answer = answer
        self._contexts = {
            node: Context(run_id, node, config, RecordDict(), {}) for node, config in nodes.items()
        }
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        """Take `run` as the one that the grid works for."""
        self._run = run

    @property
    def run(self) -> Run:
        """The run that the grid works for."""
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Return a new call. The arguments are those of Flower's `Message`."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_nodes(self) -> list[NodeInfo]:
        """Return every node. Simulated ones have no names."""
        return [NodeInfo(node_id=node) for node in self._contexts]

    def get_node_ids(self) -> list[int]:
        """Return the ids of the nodes."""
        return [node.node_id for node in self.get_nodes()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Have each of the `messages` answered, in their order, and return their ids."""
        ids = []
        for call in messages:
            # The id has no setter. Flower's own in-memory grid writes it in this way too.
            call.metadata.__dict__["_message_id"] = str(uuid4())
            ids.append(call.metadata.message_id)
            if reply := self.deliver(call):
                self._replies[call.metadata.message_id] = reply
        return ids

    def deliver(self, call: Message) -> Message | None:
        """Return the node's reply to `call`."""
        return self._answer(call, self._contexts[call.metadata.dst_node_id])

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies to the calls with `message_ids`, each only once."""
        return [self._replies.pop(call_id) for call_id in message_ids if call_id in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Return the replies to `messages`. Nothing can interrupt a site here, so `timeout` is ignored."""
        return self.pull_messages(self.push_messages(messages))


@contextmanager
def local_grid(sites: PreparedSites, resources: Resources) -> Iterator[LocalGrid]:
    """Yield a grid of simulated sites, while this process computes as one of Ray's workers would.

    Threads change a model's bytes, so their number is a worker's. It is restored afterwards, and so is
    PyTorch's random state.

    Args:
        sites: The sites, with their caches filled.
        resources: What a simulation on Ray would give each worker.
    """
    simulated = SimulatedSites(sites)
    gpus = list(range(resources.gpus))

    def answer(call: Message, context: Context) -> Message:
        with torch.random.fork_rng(gpus):  # a site's seed must not reach the server's own draws
            return handle_message(call, context, simulated.host)

    count = len(sites.names)
    nodes: dict[int, UserConfig] = {
        SERVER_NODE + 1 + position: {"partition-id": position, "num-partitions": count}
        for position in range(count)
    }
    threads_before = torch.get_num_threads()
    try:
        with threadpool_limits(resources.threads), torch.random.fork_rng(gpus), torch.enable_grad():
            torch.set_num_threads(resources.threads)
            yield LocalGrid(nodes, answer)
    finally:
        torch.set_num_threads(threads_before)


def run_locally(
    sites: PreparedSites,
    resources: Resources,
    job: JobName,
    settings: Settings,
    run: RunFolder,
    log: IO[bytes],
    show: events.Show,
) -> None:
    """Run a job in this process.

    Args:
        sites: The sites, with their caches filled.
        resources: What a simulation on Ray would give each worker.
        job: The job's name.
        settings: Its resolved settings.
        run: Its run folder.
        log: The job's log, which gets the traceback of a fault.
        show: Is called with each note and each step of progress.
    """
    with (
        plugins.our_packages_first(),
        local_grid(sites, resources) as grid,
        events.listening(show),
        _flower_logging_to(log),
        redirect_stdout(sys.stderr),  # a user's code may print, and stdout holds our results
    ):
        try:
            # By name, and only now: it imports our `strategies`, and the caller may have one of its own.
            import_module("iff_fcu_app.jobs.dispatch").run_job(job, settings, run, grid)
        except IffFcuError:
            raise
        except Exception as error:
            text = events.describe_failure(error)
            show(events.Event(kind="failed", text=text, detail=traceback.format_exc()))
            raise JobError(text) from error


@contextmanager
def _flower_logging_to(log: IO[bytes]) -> Iterator[None]:
    """Send Flower's logging to `log`. Flower's own handler would print the traceback of a site's fault."""
    logger = logging.getLogger("flwr")
    stream = io.TextIOWrapper(log, "utf-8", "backslashreplace", write_through=True)
    handlers_before = logger.handlers
    logger.handlers = [logging.StreamHandler(stream)]
    try:
        yield
    finally:
        logger.handlers = handlers_before
        stream.detach()  # or else it would close the log
