"""Reads the JSON file that describes a data set."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from iff_fcu_app.core.errors import InputError

MAX_FILE_BYTES = 2**30
Layout = TypeVar("Layout", bound=BaseModel)


def read_json(path: Path, layout: type[Layout], name: str) -> Layout:
    """Return the file at `path`, or raise an InputError unless it has the `layout` of the format `name`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over 1 GiB, the limit. Take out what is not needed, such as outlines."
            )
        return layout.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        place = f" At {'.'.join(map(str, fault['loc']))}:" if fault["loc"] else ""
        raise InputError(
            f"{path} is not in the format of {name}.{place} {fault['msg']}. Correct it."
        ) from None
