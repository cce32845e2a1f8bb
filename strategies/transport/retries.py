"""Takes calls to the nodes and brings one reply to each, within a limit, and with another try on a fault."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Message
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
    payload_bytes,
    unpack_reply,
)
from iff_fcu_app.core.weights import Weights, check_weights

SIMULATED_POLL_SECONDS, DEPLOYED_POLL_SECONDS, NODE_POLL_SECONDS = 0.01, 0.25, 1
# Flower's own reasons name no cause that an operator could act on.
REASONS = {
    ErrorCode.NODE_UNAVAILABLE: "Its node went offline.",
    ErrorCode.CLIENT_APP_CRASHED: "Its process died, perhaps for lack of memory.",
}
EXPIRED = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)


@dataclass(frozen=True)
class Fault:
    text: str  # which names the site
    code: int


def raise_faults(faults: Mapping[str, Fault], remedy: str = "") -> None:
    """As bad input, or as a divergence, only if all of them are."""
    codes = {fault.code for fault in faults.values()}
    kind = InputError if codes == {REFUSED} else DivergedError if codes == {DIVERGED} else JobError
    if faults:
        texts = list(dict.fromkeys(fault.text for fault in faults.values()))
        raise kind(f"{abridged(texts, 20, chr(10))}\n{remedy}".strip())


@dataclass
class _PendingCall:
    site: str
    call: Message
    retries: int
    deadline: float
    message_id: str | None = None  # while the node has the call
    session: str = ""  # when that node last came online
    reply: Message | None = None

    @property
    def node(self) -> int:
        return self.call.metadata.dst_node_id


class RetryingSender:
    def __init__(self, grid: Grid, compute: ComputeSettings) -> None:
        self._grid, self._compute = grid, compute
        self.bytes_sent = 0  # both ways

    def deliver(
        self, calls: Sequence[tuple[str, Message]], like: Weights | None, no_retry: Collection[str]
    ) -> list[Message]:
        """A fault comes back as an error reply. Weights must be `like` these. The `no_retry` get one try."""
        compute, now = self._compute, time.monotonic()
        pending_calls = [
            _PendingCall(site, call, 0, now)
            if site in no_retry
            else _PendingCall(site, call, compute.retries, now + compute.reconnect)
            for site, call in calls
        ]
        # Simulated sites may have to wait for each other. Their own time is limited where they run.
        queued = 0 if compute.connection else (len(calls) - 1) * compute.timeout
        sessions, looked = dict[int, str](), -float("inf")
        while unsettled := [pending for pending in pending_calls if pending.reply is None]:
            if time.monotonic() > looked + NODE_POLL_SECONDS:
                sessions = {node.node_id: node.last_activated_at for node in self._grid.get_nodes()}
                looked = time.monotonic()
            self._push(
                [e for e in unsettled if e.message_id is None and e.node in sessions], sessions, queued
            )
            sent = {pending.message_id: pending for pending in unsettled if pending.message_id is not None}
            arrived = self._grid.pull_messages(list(sent)) if sent else ()
            replies = {reply.metadata.reply_to_message_id: reply for reply in arrived}
            for pending in unsettled:
                if reply := replies.get(pending.message_id or ""):
                    self.bytes_sent += payload_bytes(reply)
                if outcome := _judged(pending, reply, like) if reply else self._overdue(pending, sessions):
                    self._settle(pending, outcome)
                    looked = -float("inf") if pending.reply is None else looked
            if not replies:
                time.sleep(DEPLOYED_POLL_SECONDS if compute.connection else SIMULATED_POLL_SECONDS)
        return [pending.reply for pending in pending_calls if pending.reply]

    def fault(self, site: str, failure: Message | None) -> Fault:
        if failure is None or failure.error.code == SILENT:
            limit = f"compute.timeout = {self._compute.timeout:g} seconds"
            return Fault(f"No reply from {site} within {limit}. Raise that if the work takes longer.", SILENT)
        reason, code = str(failure.error.reason), failure.error.code
        start = (
            "" if reason.startswith(f"{site} ") else f"{site}: " if code == REFUSED else f"{site} failed: "
        )
        return Fault(start + reason, code)

    def _push(
        self, pending_calls: Sequence[_PendingCall], sessions: Mapping[int, str], queued: float
    ) -> None:
        calls = [copy_of_call(pending.call, pending.node, queued) for pending in pending_calls]
        self.bytes_sent += sum(map(payload_bytes, calls))
        taken = set(self._grid.push_messages(calls)) if calls else set()
        for pending, call in zip(pending_calls, calls, strict=True):
            pending.message_id, pending.session = call.metadata.message_id, sessions[pending.node]
            pending.deadline = time.monotonic() + queued + self._compute.timeout
            if pending.message_id not in taken:
                pending.reply = pack_failure("Flower did not take the message for it.", call)

    def _overdue(self, pending: _PendingCall, sessions: Mapping[int, str]) -> Message | None:
        if pending.message_id is not None and sessions.get(pending.node, pending.session) != pending.session:
            return pack_failure("Its node was restarted.", pending.call)
        if pending.reply or time.monotonic() < pending.deadline:
            return None
        if pending.message_id is not None:
            return pack_failure("", pending.call, SILENT)
        pending.retries = 0
        return pack_failure("Its node is offline. Start it, or raise compute.reconnect.", pending.call)

    def _settle(self, pending: _PendingCall, outcome: Message) -> None:
        if not outcome.has_error() or outcome.error.code == REFUSED or not pending.retries:
            pending.reply = outcome
            return
        # Sites keep nothing, and the call has the seed, so another try gives what the first should have.
        events.note(f"{self.fault(pending.site, outcome).text.removesuffix('.')}. Trying again.")
        pending.retries, pending.message_id = pending.retries - 1, None
        pending.deadline = time.monotonic() + self._compute.reconnect


def _judged(pending: _PendingCall, reply: Message, like: Weights | None) -> Message:
    if reply.has_error():  # Flower's own come from the SuperLink, so they get the site's address here
        code = reply.error.code
        reason = REASONS.get(code, reply.error.reason or "")
        return pack_failure(reason, pending.call, SILENT if code in EXPIRED else code)
    try:
        if like is not None:
            check_weights(unpack_reply(reply).weights, like, pending.site)
    except JobError as error:
        return pack_failure(str(error), pending.call, code_of(error))
    except (KeyError, TypeError, ValueError):
        return pack_failure("Its reply cannot be read.", pending.call)
    return reply
