"""A real site's log of what it was asked and what it sent. It names no patient and no file."""

import json
from datetime import UTC, datetime
from pathlib import Path

from flwr.app import ConfigRecord, Message

from iff_fcu_app.core.messages import CONFIG, METRICS, TEXTS, header_of, payload_bytes

ACTIVITY_LOG = "activity.log"


def log_activity(state: Path, event: str, **details: object) -> None:
    """Append an `event` with its `details` and the time to the log in `state`, as one line of JSON."""
    line = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, **details}
    state.mkdir(parents=True, exist_ok=True, mode=0o700)
    with (state / ACTIVITY_LOG).open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


def log_call(state: Path, call: Message) -> None:
    """Log what the server's `call` asks. Only the names of its values are kept, since one can be an ID."""
    header, config = header_of(call), call.content.config_records[CONFIG]
    log_activity(
        state,
        "asked",
        run=header.site_registry.run_id if header.site_registry else None,
        kind=call.metadata.message_type,
        client=header.client,
        part=header.part,
        round=config.get("server-round"),
        values=sorted(config),
        arrays=sorted(call.content.array_records),
        bytes=payload_bytes(call),
    )


def log_reply(state: Path, reply: Message, image_bytes: int) -> None:
    """Log what the site's `reply` holds. `image_bytes` is the size of one image, if the site shares any."""
    if reply.has_error():  # its text may quote an ID that the server has sent
        log_activity(state, "sent an error", code=reply.error.code)
        return
    content = reply.content
    texts = content.config_records.get(TEXTS, ConfigRecord())
    images = texts.get("images")
    log_activity(
        state,
        "sent",
        values=sorted([*content.metric_records[METRICS], *texts]),
        arrays=sorted(content.array_records),
        images=len(images) // image_bytes if isinstance(images, bytes) else 0,
        bytes=payload_bytes(reply),
    )
