"""Packs and unpacks the Flower messages: the server's calls, and the sites' replies.

They have the records that Flower's own Strategies and mods expect. A call also has a header.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from typing import Any, Literal, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import SType
from numpy.typing import NDArray
from pydantic import BaseModel

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import DivergedError, IffFcuError, InputError
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.packing import npy_header, pack, view
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.core.weights import Weights, copied

Scalars = dict[str, bool | bytes | float | int | str]
# The kinds of call, which reach a NumPyClient's get_properties, fit and evaluate.
Kind = Literal["query", "train", "evaluate"]
# The kinds that a real site answers from its own records, without any data or client.
RecordsKind = Literal["query.purge", "query.filed"]

# Among a call's sets of arrays: the model that the call is about, a teacher, and brokered retain images.
MODEL, TEACHER, RETAIN = "model", "teacher", "retain"
OF_PART = "part"  # the group id of a call that a site answers for its forget set
PACKED = "packed"  # the key and the type of the single array in a packed record

# Flower's own keys for the model, the config, the numbers in a reply, and the number of examples among those.
ARRAYS, CONFIG, METRICS, EXAMPLES = "arrays", "config", "metrics", "num-examples"
# Our keys: for a call's header or a reply's, and for a reply's other arrays and its other values.
HEADER, RESULTS, TEXTS = "header", "results", "texts"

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
        phase: In a retraining, the phase whose training images the site is to use.
        marker_label: The label of this site's marker, if it plants one.
        options: The options of the Strategy that calls.
        with_mods: Whether the call passes through the mods in `train.mods`.
    """

    client: str
    settings: Settings
    spec: ModelSpec | None
    site_registry: SiteRegistry | None
    part: str | None = None
    digest: str | None = None
    phase: int | None = None
    marker_label: int | None = None
    options: dict[str, Any] = {}
    with_mods: bool = False


@dataclass(frozen=True)
class Reply:
    """A site's answer to a call.

    Attributes:
        metrics: The values that the client reports, by name.
        examples: The number of examples that the client reports with them.
        weights: The site's model after a call to train. At the server, these arrays are read-only.
        results: Any other arrays that the client returns.
        compute: The images that the site's models have processed. One without gradients counts a third.
        state: What the client keeps for its next call, encrypted, if that is anything.
    """

    metrics: Scalars
    examples: int = 0
    weights: Weights = field(default_factory=dict)
    results: Weights = field(default_factory=dict)
    compute: float = 0
    state: bytes = b""


def to_record(weights: Weights) -> ArrayRecord:
    """Return `weights` as an ordinary Flower record, sorted by name."""
    record = ArrayRecord()
    for name in sorted(weights):
        array = np.asarray(weights[name], order="C")
        dtype = _name_of(array.dtype)
        data = b"".join([npy_header(dtype, array.shape), array.ravel().view(np.uint8).data])
        record[name] = Array(dtype, array.shape, SType.NUMPY, data)
    return record


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes longer for this than for the copy of a small array


def to_weights(record: ArrayRecord) -> Weights:
    """Return a writable copy of the weights in `record`."""
    return copied(view_of(record))


def view_of(record: ArrayRecord) -> Weights:
    """Return the weights in `record`, which may be packed, as read-only arrays and without copying them."""
    if PACKED in record and record[PACKED].stype == PACKED:
        return view(record[PACKED].data)
    return {name: _view_of_array(array) for name, array in record.items()}


def _view_of_array(array: Array) -> NDArray[Any]:
    header = npy_header(array.dtype, tuple(array.shape))
    if not array.data.startswith(header):  # as for a user's array in Fortran order
        return array.numpy()
    return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)


def packed(record: ArrayRecord) -> ArrayRecord:
    """Return `record` as one single array. To a real site, each array travels as a request of its own."""
    data = pack(view_of(record))
    return ArrayRecord({PACKED: Array(dtype="uint8", shape=(len(data),), stype=PACKED, data=data)})


def with_records(content: RecordDict, convert: Callable[[ArrayRecord], ArrayRecord]) -> RecordDict:
    """Return a message's `content` with each record of arrays replaced by what `convert` makes of it."""
    converted = {name: convert(record) for name, record in content.array_records.items()}
    return RecordDict({**content, **converted})


def pack_call(
    node: int,
    kind: Kind | RecordsKind,
    header: CallHeader,
    config: Scalars,
    arrays: Mapping[str, ArrayRecord],
    state: bytes = b"",
) -> Message:
    """Return a call from the server to a site.

    Args:
        node: Flower's id of the site's node.
        kind: Which of the client's methods is to answer.
        header: What the site needs to build that client.
        config: The values that the method gets.
        arrays: The models and other arrays to send, by name.
        state: The `state` of the site's last reply.
    """
    content = RecordDict({ARRAYS if name == MODEL else name: record for name, record in arrays.items()})
    content[CONFIG] = ConfigRecord(dict(config))
    content[HEADER] = ConfigRecord({"json": header.model_dump_json(by_alias=True), "state": state})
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
    return CallHeader.model_validate_json(str(message.content.config_records[HEADER]["json"]))


def state_of(message: Message) -> bytes:
    """Return the client's encrypted state in `message`, which is a call or a reply."""
    return cast(bytes, message.content.config_records[HEADER]["state"])


def records_of(content: RecordDict) -> dict[str, ArrayRecord]:
    """Return the sets of arrays in a call's `content` by name, with Flower's own key as `MODEL`."""
    return {MODEL if name == ARRAYS else name: record for name, record in content.array_records.items()}


def unpack_call(message: Message) -> tuple[CallHeader, Scalars, dict[str, Weights]]:
    """Return the header of the call `message`, its config, and writable copies of its arrays by name."""
    return (
        header_of(message),
        cast(Scalars, dict(message.content.config_records[CONFIG])),
        {name: to_weights(record) for name, record in records_of(message.content).items()},
    )


def pack_reply(reply: Reply, call: Message) -> Message:
    """Return the message that carries `reply` as the answer to `call`. An empty record is left out."""
    numbers, texts = MetricRecord({EXAMPLES: int(reply.examples)}), ConfigRecord()
    for name, value in reply.metrics.items():
        if isinstance(value, Real) and not isinstance(value, bool):
            numbers[name] = value if isinstance(value, int) else float(value)
        else:
            texts[name] = value
    records: dict[str, Any] = {
        ARRAYS: to_record(reply.weights),
        METRICS: numbers,
        RESULTS: to_record(reply.results),
        TEXTS: texts,
        HEADER: ConfigRecord({"compute": reply.compute, "state": reply.state}),
    }
    return Message(RecordDict({name: record for name, record in records.items() if record}), reply_to=call)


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
    total += 8 * sum(map(len, message.content.metric_records.values()))
    for config in message.content.config_records.values():
        for value in config.values():
            total += len(value) if isinstance(value, str | bytes) else 8
    return total


def unpack_reply(message: Message) -> Reply:
    """Return the reply that `message` carries. Its weights are read-only views of the message."""
    content = message.content
    metrics: dict[str, Any] = {**content.metric_records[METRICS], **content.config_records.get(TEXTS, {})}
    examples = metrics.pop(EXAMPLES)
    weights, results = (view_of(content.array_records.get(key, ArrayRecord())) for key in (ARRAYS, RESULTS))
    header: Mapping[str, Any] = content.config_records.get(HEADER, {})
    return Reply(metrics, examples, weights, results, header.get("compute", 0), header.get("state", b""))
