"""Plain text for reports: tables, quantities, and names that cannot disturb a terminal."""

import re
from collections.abc import Iterable, Sequence

_QUANTITY = re.compile(r"-|[-+]?\d[\d,.]*(e[-+]\d+)?( ?[A-Za-z%/]+)?")


def printable(text: str) -> str:
    """Text from a model, with control characters spelt out, so that it stays on its line and moves no cursor."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs()) for line in text.split("\n"))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns: those of quantities to the right, and the others to the left."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        texts = [title, *(printable(str(cell)) for cell in cells)]
        align = str.rjust if all(map(_QUANTITY.fullmatch, texts[1:])) else str.ljust
        width = max(map(len, texts))
        columns.append([align(text, width) for text in texts])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def listing(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    shown = ", ".join(map(printable, names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def size(nbytes: int) -> str:
    return _scaled(nbytes, ("B", "KiB", "MiB", "GiB", "TiB"), 1024)


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"), 1000)


def rate(amount: float, unit: str) -> str:
    """`amount` of `unit` a second."""
    return _scaled(amount, [f"{prefix}{unit}/s" for prefix in ("", "k", "M", "G", "T")], 1000) if amount else "-"


def _scaled(amount: float, units: Sequence[str], step: int) -> str:
    power = next((power for power in range(len(units)) if amount < step ** (power + 1)), len(units) - 1)
    amount /= step**power
    return f"{amount:.{4 if amount >= 999.5 else 3}g} {units[power]}"
