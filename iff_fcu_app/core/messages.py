"""What the server and a site send each other, as Flower messages."""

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
# They reach a NumPyClient's get_properties, fit and evaluate.
Kind = Literal["query", "train", "evaluate"]
MODEL, OF_PART, PACKED = "model", "part", "packed"
# Error codes beyond Flower's own: the site's input is bad, or the model is, or no reply came in time.
REFUSED, DIVERGED, SILENT = 100, 101, 102


class CallHeader(BaseModel, frozen=True):
    """What a site needs to build its client. Every message has it, since sites keep nothing."""

    client: str  # module:Class
    settings: Settings
    spec: ModelSpec | None  # unknown until the sites have named their classes
    site_registry: SiteRegistry | None  # None in a run's first job
    part: str | None = None  # the part that the site is to answer for
    digest: str | None = None  # of the data that the site must still have
    marker_label: int | None = None  # if this site plants a marker
    options: dict[str, Any] = {}  # of the Strategy that calls


@dataclass(frozen=True)
class Reply:
    metrics: Scalars
    examples: int = 0
    weights: Weights = field(default_factory=dict)  # read-only, at the server


def to_record(weights: Weights) -> ArrayRecord:
    """As one array, since Flower's cost goes by their number."""
    data = pack(weights)
    return ArrayRecord({PACKED: Array(dtype="uint8", shape=(len(data),), stype=PACKED, data=data)})


def to_weights(record: ArrayRecord) -> Weights:
    return copied(view_of(record))


def view_of(record: ArrayRecord) -> Weights:
    return view(record[PACKED].data)


def pack_call(
    node: int, kind: Kind, header: CallHeader, config: Scalars, arrays: Mapping[str, ArrayRecord]
) -> Message:
    header_record = ConfigRecord({"json": header.model_dump_json(by_alias=True)})
    content = RecordDict({"header": header_record, "config": ConfigRecord(dict(config)), **arrays})
    # The server's own timeout must come first, because it names the site.
    ttl = header.settings.compute.timeout + 60
    # A reply keeps the group, which tells a part's from its site's.
    return Message(content, node, kind, ttl=ttl, group_id=OF_PART if header.part else "")


def copy_of_call(call: Message, node: int, longer: float = 0) -> Message:
    """The same call with a new lifetime. Flower takes each message once."""
    was = call.metadata
    return Message(call.content, node, was.message_type, ttl=was.ttl + longer, group_id=was.group_id)


def audited_names(retrains: int) -> list[str]:
    """Of the models in an audit's call: the one from before the request, the candidate, and the retrains."""
    return ["before", MODEL, *(f"retrain-{number}" for number in range(retrains))]


def header_of(message: Message) -> CallHeader:
    return CallHeader.model_validate_json(str(message.content.config_records["header"]["json"]))


def unpack_call(message: Message) -> tuple[CallHeader, Scalars, dict[str, Weights]]:
    return (
        header_of(message),
        cast(Scalars, dict(message.content.config_records["config"])),
        {name: to_weights(record) for name, record in message.content.array_records.items()},
    )


def pack_reply(reply: Reply, call: Message) -> Message:
    records: dict[str, Any] = {
        "metrics": ConfigRecord(dict(reply.metrics)),
        "examples": ConfigRecord({"count": reply.examples}),
        MODEL: to_record(reply.weights),
    }
    return Message(RecordDict(records), reply_to=call)


def pack_failure(reason: str, call: Message, code: int = 0) -> Message:
    return Message(Error(code=code, reason=reason), reply_to=call)


def code_of(error: IffFcuError) -> int:
    return {InputError: REFUSED, DivergedError: DIVERGED}.get(type(error), 0)


def payload_bytes(message: Message) -> int:
    """Flower's own count fails on an empty text."""
    if not message.has_content():
        return 0
    values = (value for record in message.content.config_records.values() for value in record.values())
    scalars = sum(len(value) if isinstance(value, str | bytes) else 8 for value in values)
    return scalars + sum(record.count_bytes() for record in message.content.array_records.values())


def unpack_reply(message: Message) -> Reply:
    configs = message.content.config_records
    return Reply(
        cast(Scalars, dict(configs["metrics"])),
        cast(int, configs["examples"]["count"]),
        view_of(message.content.array_records[MODEL]),
    )
