"""Packs and unpacks the Flower messages: the server's calls, and the sites' replies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from pydantic import BaseModel

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import DivergedError, IffFcuError, InputError
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.packing import pack, view
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.core.weights import Weights, copied

Scalars = dict[str, bool | bytes | float | int | str]
# The kinds of call, which reach a NumPyClient's get_properties, fit and evaluate.
Kind = Literal["query", "train", "evaluate"]
MODEL = "model"  # the key of the model that a call or a reply is about
OF_PART = "part"  # the group id of a call that a site answers for its forget set
PACKED = "packed"  # the key and the type of the single array in a record of weights
# Error codes beyond Flower's own.
REFUSED = 100  # the site's input is bad
DIVERGED = 101  # the model has NaN or infinite values
SILENT = 102  # no reply came in time


class CallHeader(BaseModel, frozen=True):
    """What a site needs to build its client. Every call carries it, since a client lives for one message.

    Attributes:
        client: The client's class, as module:Class.
        settings: The job's settings.
        spec: The model's description, or None until the sites have named their classes.
        site_registry: The run's classes, sites and forget sets, or None in a run's first job.
        part: The name of the forget set that the site is to answer for, in place of itself.
        digest: The digest of the data that the site must still have.
        marker_label: The label of this site's marker, if it plants one.
        options: The options of the Strategy that calls.
    """

    client: str
    settings: Settings
    spec: ModelSpec | None
    site_registry: SiteRegistry | None
    part: str | None = None
    digest: str | None = None
    marker_label: int | None = None
    options: dict[str, Any] = {}


@dataclass(frozen=True)
class Reply:
    """A site's answer to a call.

    Attributes:
        metrics: The values that the client reports, by name.
        examples: The number of examples that the client reports with them.
        weights: The site's model after a call to train. At the server, these arrays are read-only.
    """

    metrics: Scalars
    examples: int = 0
    weights: Weights = field(default_factory=dict)


def to_record(weights: Weights) -> ArrayRecord:
    """Return `weights` as a Flower record. It holds one packed array, since Flower's cost is per array."""
    data = pack(weights)
    return ArrayRecord({PACKED: Array(dtype="uint8", shape=(len(data),), stype=PACKED, data=data)})


def to_weights(record: ArrayRecord) -> Weights:
    """Return a writable copy of the weights in `record`."""
    return copied(view_of(record))


def view_of(record: ArrayRecord) -> Weights:
    """Return the weights in `record` as read-only arrays, without copying them."""
    return view(record[PACKED].data)


def pack_call(
    node: int, kind: Kind, header: CallHeader, config: Scalars, arrays: Mapping[str, ArrayRecord]
) -> Message:
    """Return a call from the server to a site.

    Args:
        node: Flower's id of the site's node.
        kind: Which of the client's methods is to answer.
        header: What the site needs to build that client.
        config: The values that the method gets.
        arrays: The models and other arrays to send, by name.
    """
    header_record = ConfigRecord({"json": header.model_dump_json(by_alias=True)})
    content = RecordDict({"header": header_record, "config": ConfigRecord(dict(config)), **arrays})
    # The server's own timeout must come first, because it names the site.
    ttl = header.settings.compute.timeout + 60
    # A reply keeps the group id, which tells the reply for a forget set from the one for its site.
    return Message(content, node, kind, ttl=ttl, group_id=OF_PART if header.part else "")


def copy_of_call(call: Message, node: int, longer: float = 0) -> Message:
    """Return the same call as a new message, because Flower takes each message only once.

    Args:
        call: The message to copy.
        node: The id of the node that gets the copy.
        longer: The seconds to add to the message's lifetime, which starts anew.
    """
    metadata = call.metadata
    return Message(
        call.content, node, metadata.message_type, ttl=metadata.ttl + longer, group_id=metadata.group_id
    )


def audited_names(retrains: int) -> list[str]:
    """Return the names of the models in an audit's call, for a number of `retrains`.

    The model from before the request comes first, then the unlearned model, and then the retrains.
    """
    return ["before", MODEL, *(f"retrain-{number}" for number in range(retrains))]


def header_of(message: Message) -> CallHeader:
    """Return the header of the call `message`."""
    return CallHeader.model_validate_json(str(message.content.config_records["header"]["json"]))


def unpack_call(message: Message) -> tuple[CallHeader, Scalars, dict[str, Weights]]:
    """Return the header of the call `message`, its config, and writable copies of its arrays by name."""
    return (
        header_of(message),
        cast(Scalars, dict(message.content.config_records["config"])),
        {name: to_weights(record) for name, record in message.content.array_records.items()},
    )


def pack_reply(reply: Reply, call: Message) -> Message:
    """Return the message that carries `reply` as the answer to `call`."""
    records: dict[str, Any] = {
        "metrics": ConfigRecord(dict(reply.metrics)),
        "examples": ConfigRecord({"count": reply.examples}),
        MODEL: to_record(reply.weights),
    }
    return Message(RecordDict(records), reply_to=call)


def pack_failure(reason: str, call: Message, code: int = 0) -> Message:
    """Return the message that answers `call` with an error, which has a `reason` and an error `code`."""
    return Message(Error(code=code, reason=reason), reply_to=call)


def code_of(error: IffFcuError) -> int:
    """Return the error code that tells the server the kind of `error`, or 0 if that kind has no code."""
    return {InputError: REFUSED, DivergedError: DIVERGED}.get(type(error), 0)


def payload_bytes(message: Message) -> int:
    """Return the size of the content of `message`. Flower's own count fails on an empty text."""
    if not message.has_content():
        return 0
    total = sum(record.count_bytes() for record in message.content.array_records.values())
    for config in message.content.config_records.values():
        for value in config.values():
            total += len(value) if isinstance(value, str | bytes) else 8
    return total


def unpack_reply(message: Message) -> Reply:
    """Return the reply that `message` carries. Its weights are read-only views of the message."""
    configs = message.content.config_records
    return Reply(
        cast(Scalars, dict(configs["metrics"])),
        cast(int, configs["examples"]["count"]),
        view_of(message.content.array_records[MODEL]),
    )
