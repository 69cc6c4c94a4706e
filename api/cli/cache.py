"""Show or clear the compile cache, and move tuning records between machines.

The cache lies under RABBET_CACHE_DIR, or else in the user's cache folder.

  rabbet cache
  rabbet cache clear                   tuning records stay
  rabbet cache export records.json     write the tuning records to a file
  rabbet cache import records.json     add those of a file
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

import rabbet as rb
from rabbet.cli.terminal import Result, note
from rabbet.runtime.compiling.disk_cache import Cache
from rabbet.runtime.inspecting.report.text import printable, size, table

_MOVES = {"export": rb.export_records, "import": rb.import_records}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["info", "clear", *_MOVES], default="info", help="default: info")
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="for export and import")


def execute(args: Namespace) -> Result:
    if (args.action in _MOVES) != (args.file is not None):
        raise rb.InputError(f"cache {args.action} takes {'no' if args.file else 'a'} file")
    if args.action in _MOVES:
        _MOVES[args.action](args.file)
        return Result(f"{args.action}ed the tuning records", {f"{args.action}ed": str(args.file)})
    cache = Cache()
    if args.action == "clear":
        held = sum(usage.bytes for usage in cache.usage().values())
        cache.clear()
        note(f"removed {size(held)}")
    usage = cache.usage()
    rows = [(kind, x.entries, size(x.bytes)) for kind, x in usage.items()]
    text = f"{printable(str(cache.folder))}, at most {size(cache.limit)}\n\n{table(['kind', 'entries', 'size'], rows)}"
    kinds = {kind: asdict(x) for kind, x in usage.items()}
    return Result(text, {"folder": str(cache.folder), "limit": cache.limit, "kinds": kinds})
