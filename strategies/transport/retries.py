"""Sends calls to the nodes, retries those that fail, and gets one reply to each within a time limit."""

import math
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import ArrayRecord, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from iff_fcu_app.core import events
from iff_fcu_app.core.config import ComputeSettings
from iff_fcu_app.core.errors import DivergedError, InputError, JobError, abridged
from iff_fcu_app.core.messages import (
    DIVERGED,
    REFUSED,
    SILENT,
    code_of,
    copy_of_call,
    pack_failure,
    packed,
    payload_bytes,
    to_record,
    unpack_reply,
    view_of,
    with_records,
)
from iff_fcu_app.core.weights import Weights, check_weights

# How often the server looks for replies, and for the nodes that are online.
SIMULATED_POLL_SECONDS = 0.01
DEPLOYED_POLL_SECONDS = 0.25
NODE_POLL_SECONDS = 1

# Flower's own reasons name no cause that an operator could act on.
REASONS = {
    ErrorCode.NODE_UNAVAILABLE: "Its node went offline.",
    ErrorCode.CLIENT_APP_CRASHED: "Its process died, perhaps for lack of memory.",
}
# How Flower passes on that a site's executor has refused the code.
NOT_APPROVED = r"<class '\w+\.NotApprovedError'>:<'(.*)'>"
EXPIRED = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)


@dataclass(frozen=True)
class Fault:
    """The reason why a site has given no usable reply.

    Attributes:
        text: What the user is told. It names the site.
        code: One of Flower's error codes, or of those in `iff_fcu_app.core.messages`.
    """

    text: str
    code: int


def raise_faults(faults: Mapping[str, Fault], remedy: str = "") -> None:
    """Raise one error that lists the `faults` and ends with `remedy`. Do nothing if there is no fault.

    Raises:
        InputError: Every fault is a site's refusal of bad input.
        DivergedError: Every fault is a model with NaN or infinite values.
        JobError: The faults are of another kind, or of several kinds.
    """
    if not faults:
        return
    distinct_texts = list(dict.fromkeys(fault.text for fault in faults.values()))
    listing = abridged(distinct_texts, 20, "\n")
    text = f"{listing}\n{remedy}".strip()
    codes = {fault.code for fault in faults.values()}
    if codes == {REFUSED}:
        raise InputError(text)
    if codes == {DIVERGED}:
        raise DivergedError(text)
    raise JobError(text)


@dataclass
class _PendingCall:
    """A call on its way to a final reply.

    Attributes:
        site: The name of the site that is called.
        call: The message, of which each try sends a new copy.
        retries: The number of retries that are left.
        deadline: When the wait ends, first for the node to be online and then for its reply.
        message_id: The id of the copy that the node has, or None while the call waits to be sent.
        session: The node's session when the call was sent, which is the time at which it came online.
        reply: The final reply, which may be an error.
    """

    site: str
    call: Message
    retries: int
    deadline: float
    message_id: str | None = None
    session: str = ""
    reply: Message | None = None

    @property
    def node(self) -> int:
        """The id of the node that the call goes to."""
        return self.call.metadata.dst_node_id


class RetryingSender:
    """Delivers calls, and sends a call again if its node fails, restarts or stays silent.

    Args:
        grid: Flower's connection to the nodes.
        compute: The settings that give the time limits and the number of retries.

    Attributes:
        bytes_sent: The bytes of all calls and all replies so far.
        compute: The sum of the `compute` in all usable replies so far.
    """

    def __init__(self, grid: Grid, compute: ComputeSettings) -> None:
        self._grid = grid
        self._compute = compute
        self.bytes_sent = 0
        self.compute = 0.0

    def deliver(
        self, calls: Sequence[tuple[str, Message]], like: Weights | None, no_retry: Collection[str]
    ) -> list[Message]:
        """Send calls, and return one reply to each, in their order. A fault comes back as an error reply.

        Args:
            calls: The calls, each with the name of its site.
            like: If the replies are models, a model with the names, shapes and dtypes that they must have.
            no_retry: The sites that get only one try, and are not waited for if they are offline.
        """
        compute = self._compute
        pending_calls = self._as_pending(
            _with_packed_arrays(calls) if compute.connection else calls, no_retry
        )
        # Simulated sites may have to wait for each other. Their own time is limited where they run.
        queue_seconds = 0 if compute.connection else (len(calls) - 1) * compute.timeout
        sessions: dict[int, str] = {}  # of the nodes that are online
        nodes_polled_at = -math.inf
        while unsettled := [pending for pending in pending_calls if pending.reply is None]:
            if time.monotonic() > nodes_polled_at + NODE_POLL_SECONDS:
                sessions = {node.node_id: node.last_activated_at for node in self._grid.get_nodes()}
                nodes_polled_at = time.monotonic()
            unsent = [pending for pending in unsettled if pending.message_id is None]
            self._push([pending for pending in unsent if pending.node in sessions], sessions, queue_seconds)
            replies = self._pull(unsettled)
            for pending in unsettled:
                outcome: Message | None
                if reply := replies.get(pending.message_id or ""):
                    self.bytes_sent += payload_bytes(reply)
                    outcome = self._checked_reply(pending, reply, like)
                else:
                    outcome = self._failure_if_overdue(pending, sessions)
                if outcome:
                    self._settle_or_retry(pending, outcome)
                    if pending.reply is None:  # a retry follows, so look again at which nodes are online
                        nodes_polled_at = -math.inf
            if not replies:
                time.sleep(DEPLOYED_POLL_SECONDS if compute.connection else SIMULATED_POLL_SECONDS)
        return [pending.reply for pending in pending_calls if pending.reply]

    def fault(self, site: str, failure: Message | None) -> Fault:
        """Return the fault of `site`, from its error reply `failure`, or from None if it has no reply."""
        if failure is None or failure.error.code == SILENT:
            limit = f"compute.timeout = {self._compute.timeout:g} seconds"
            advice = "Raise that if the work takes longer."
            if self._compute.connection:
                advice += " If it does not, a transfer has stalled, so check the site's log and its network."
            return Fault(f"No reply from {site} within {limit}. {advice}", SILENT)
        reason = str(failure.error.reason)
        code = failure.error.code
        if reason.startswith(f"{site} "):
            return Fault(reason, code)
        if code == REFUSED:
            return Fault(f"{site}: {reason}", code)
        return Fault(f"{site} failed: {reason}", code)

    def _as_pending(
        self, calls: Sequence[tuple[str, Message]], no_retry: Collection[str]
    ) -> list[_PendingCall]:
        """Give each of the `calls` its retries, and the deadline by which its node must be online."""
        now = time.monotonic()
        pending_calls = []
        for site, call in calls:
            if site in no_retry:
                pending = _PendingCall(site, call, retries=0, deadline=now)
            else:
                pending = _PendingCall(site, call, self._compute.retries, now + self._compute.reconnect)
            pending_calls.append(pending)
        return pending_calls

    def _push(
        self, pending_calls: Sequence[_PendingCall], sessions: Mapping[int, str], queue_seconds: float
    ) -> None:
        """Send a new copy of each of the `pending_calls`, and start the wait for its reply."""
        calls = [copy_of_call(pending.call, pending.node, queue_seconds) for pending in pending_calls]
        self.bytes_sent += sum(map(payload_bytes, calls))
        taken = set(self._grid.push_messages(calls)) if calls else set()
        for pending, call in zip(pending_calls, calls, strict=True):
            pending.message_id = call.metadata.message_id
            pending.session = sessions[pending.node]
            pending.deadline = time.monotonic() + queue_seconds + self._compute.timeout
            if pending.message_id not in taken:
                pending.reply = pack_failure("Flower did not take the message for it.", call)

    def _pull(self, pending_calls: Sequence[_PendingCall]) -> dict[str, Message]:
        """Return the replies to `pending_calls` that have arrived, each by the id of its call."""
        sent = {pending.message_id: pending for pending in pending_calls if pending.message_id is not None}
        if not sent:
            return {}
        return {reply.metadata.reply_to_message_id: reply for reply in self._grid.pull_messages(list(sent))}

    def _failure_if_overdue(self, pending: _PendingCall, sessions: Mapping[int, str]) -> Message | None:
        """Return an error reply if the node of `pending` has restarted or is too late, or else None."""
        was_sent = pending.message_id is not None
        if was_sent and sessions.get(pending.node, pending.session) != pending.session:
            return pack_failure("Its node was restarted.", pending.call)
        if pending.reply or time.monotonic() < pending.deadline:
            return None
        if was_sent:
            return pack_failure("", pending.call, SILENT)
        pending.retries = 0  # the node has had all of compute.reconnect to come online
        return pack_failure("Its node is offline. Start it, or raise compute.reconnect.", pending.call)

    def _settle_or_retry(self, pending: _PendingCall, outcome: Message) -> None:
        """Take `outcome` as the final reply, or queue `pending` again if a retry is left and could help."""
        if not outcome.has_error() or outcome.error.code == REFUSED or not pending.retries:
            pending.reply = outcome
            return
        # The call has the seed and the client's state, so another try gives what the first should have.
        events.note(f"{self.fault(pending.site, outcome).text.removesuffix('.')}. Trying again.")
        pending.retries -= 1
        pending.message_id = None
        pending.deadline = time.monotonic() + self._compute.reconnect

    def _checked_reply(self, pending: _PendingCall, reply: Message, like: Weights | None) -> Message:
        """Return `reply` if it is usable and its weights fit `like`, or else an error that says why not."""
        if reply.has_error():
            # Flower's own errors come from the SuperLink, so each is packed anew with the site's address.
            code = reply.error.code
            reason = REASONS.get(code, reply.error.reason or "")
            if refusal := re.fullmatch(NOT_APPROVED, reason):
                return pack_failure(refusal[1], pending.call, REFUSED)
            return pack_failure(reason, pending.call, SILENT if code in EXPIRED else code)
        try:
            if self._compute.connection:
                reply.content = with_records(reply.content, lambda record: to_record(view_of(record)))
            answer = unpack_reply(reply)
            if like is not None:
                check_weights(answer.weights, like, pending.site)
        except JobError as error:
            return pack_failure(str(error), pending.call, code_of(error))
        except (KeyError, TypeError, ValueError):
            return pack_failure("Its reply cannot be read.", pending.call)
        self.compute += answer.compute
        return reply


def _with_packed_arrays(calls: Sequence[tuple[str, Message]]) -> list[tuple[str, Message]]:
    """Return copies of `calls` with packed records. A model that goes to many sites is packed only once."""
    by_id: dict[int, ArrayRecord] = {}

    def packed_once(record: ArrayRecord) -> ArrayRecord:
        if id(record) not in by_id:
            by_id[id(record)] = packed(record)
        return by_id[id(record)]

    copies = [(site, copy_of_call(call, call.metadata.dst_node_id)) for site, call in calls]
    for _, call in copies:
        call.content = with_records(call.content, packed_once)
    return copies
