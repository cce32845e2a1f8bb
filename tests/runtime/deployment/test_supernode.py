"""A reply that a killed job has displaced is still sent."""

from unittest import mock

from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState, MessageEntry

from iff_fcu_app.runtime.deployment.supernode import also_for_waiting_replies


def test_the_node_turns_to_its_replies_only_if_a_message_has_come_or_a_reply_waits():
    state, idle = InMemoryNodeState(InMemoryObjectStore()), also_for_waiting_replies(lambda state: None)
    state.msg_store["call"] = MessageEntry(mock.Mock(metadata=mock.Mock(run_id=7, reply_to_message_id="")))
    assert idle(state=state) is None
    state.msg_store["reply"] = MessageEntry(
        mock.Mock(metadata=mock.Mock(run_id=7, reply_to_message_id="call"))
    )
    assert idle(state=state) == 7 and also_for_waiting_replies(lambda state: 8)(state=state) == 8
    assert len(state.get_messages_legacy(is_reply=True)) == 1 and idle(state=state) is None
