"""Runs `flower-supernode`, mended so that a killed job cannot make the site lag behind by one reply.

Flower's node sends replies only just after it has pulled a message, and stops at the first that is ready. If
that one is a leftover of a job that has ended, the reply that the next job waits for is never sent.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

Pull = Callable[..., int | None]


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
    loop._pull_and_store_message = also_for_waiting_replies(loop._pull_and_store_message)
    import_module("flwr.supernode.cli").flower_supernode()


if __name__ == "__main__":
    main()
