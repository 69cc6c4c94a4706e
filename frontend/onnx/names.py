"""Making a file's names usable: all of them text, and those of layers and outputs distinct."""

from functools import cache
from typing import Any

# What holds no names, and what would take longest to look through.
_UNREAD = {"doc_string", "metadata_props", "training_info", "value_info"}


def escape_bytes(message: Any) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes. Replace each by text, with those bytes escaped."""
    for field, is_text, is_repeated in _fields(message.DESCRIPTOR):
        if is_repeated or message.HasField(field):
            content = getattr(message, field)
            for place, item in enumerate(content if is_repeated else [content]):
                if not is_text:
                    escape_bytes(item)
                elif isinstance(item, bytes) and is_repeated:
                    content[place] = as_text(item)
                elif isinstance(item, bytes):
                    setattr(message, field, as_text(item))


def as_text(string: str | bytes) -> str:
    return string.decode(errors="backslashreplace") if isinstance(string, bytes) else string


@cache
def _fields(descriptor: Any) -> list[tuple[str, bool, bool]]:
    return [
        (field.name, field.type == field.TYPE_STRING, not field.has_presence)
        for field in descriptor.fields
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in _UNREAD
    ]
