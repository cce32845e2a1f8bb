"""Runs `flower-supernode`, mended so that the site neither lags by one reply nor sleeps between rounds.

Flower's node sends replies only just after it has pulled a message, and stops at the first that is ready. If
that one is a leftover of a killed job, the reply that the next job waits for is never sent. The node also
sleeps for three seconds whenever it finds no message, as it does after every reply.
"""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

Pull = Callable[..., int | None]
# For this long after a message, the node polls this many times as often. An idle site keeps Flower's pace.
BUSY_SECONDS, SPEED_UP = 60, 15


class Pace:
    """Stands in for the module `time` in Flower's node, and shortens its sleeps while a job is running."""

    def __init__(self) -> None:
        self._busy_until = 0.0

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or for less if a message has come lately."""
        time.sleep(seconds / SPEED_UP if time.monotonic() < self._busy_until else seconds)

    def watching(self, pull: Pull) -> Pull:
        """Return `pull`, changed so that each message that it finds sets the pace."""

        def pull_and_note(**arguments: Any) -> int | None:
            if run_id := pull(**arguments):
                self._busy_until = time.monotonic() + BUSY_SECONDS
            return run_id

        return pull_and_note


def also_for_waiting_replies(pull: Pull) -> Pull:
    """Return `pull`, changed so that it also names a run if no message has come but a reply is waiting."""

    def pull_or_wake(*, state: Any, **arguments: Any) -> int | None:
        run_id = pull(state=state, **arguments)
        with state.lock_msg_store:
            waiting = [entry.message.metadata for entry in state.msg_store.values() if not entry.is_retrieved]
        return run_id or next((each.run_id for each in waiting if each.reply_to_message_id), None)

    return pull_or_wake


def main() -> None:
    """Run the node with this process's arguments."""
    loop: Any = import_module("flwr.supernode.start_client_internal")
    if "_pull_and_store_message" not in loop.start_client_internal.__code__.co_names:
        sys.exit("This release of Flower pulls messages in another way. Install the one that iff-fcu needs.")
    loop.time = pace = Pace()
    loop._pull_and_store_message = also_for_waiting_replies(pace.watching(loop._pull_and_store_message))
    import_module("flwr.supernode.cli").flower_supernode()


if __name__ == "__main__":
    main()
