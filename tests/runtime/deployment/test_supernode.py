"""A reply that a killed job has displaced is still sent, and the node does not sleep through a job."""

from unittest import mock

from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState, MessageEntry

from iff_fcu_app.runtime.deployment import supernode
from iff_fcu_app.runtime.deployment.supernode import Pace, also_for_waiting_replies


def test_the_node_turns_to_its_replies_only_if_a_message_has_come_or_a_reply_waits():
    state, idle = InMemoryNodeState(InMemoryObjectStore()), also_for_waiting_replies(lambda state: None)
    state.msg_store["call"] = MessageEntry(mock.Mock(metadata=mock.Mock(run_id=7, reply_to_message_id="")))
    assert idle(state=state) is None
    state.msg_store["reply"] = MessageEntry(
        mock.Mock(metadata=mock.Mock(run_id=7, reply_to_message_id="call"))
    )
    assert idle(state=state) == 7 and also_for_waiting_replies(lambda state: 8)(state=state) == 8
    assert len(state.get_messages_legacy(is_reply=True)) == 1 and idle(state=state) is None


def test_the_node_sleeps_briefly_only_for_a_minute_after_a_message(monkeypatch):
    monkeypatch.setattr(supernode, "time", clock := mock.Mock())
    pace = Pace()
    for now, run_id, seconds in [(100, None, 3), (101, 7, 0.2), (160, None, 0.2), (162, None, 3)]:
        clock.monotonic.return_value = now
        assert pace.watching(lambda state: state)(state=run_id) == run_id
        pace.sleep(3)
        clock.sleep.assert_called_with(seconds)
