"""The `rabbet` command. Each subcommand is a module with `add_arguments` and `execute`; its docstring is its help."""

import json
import os
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib.metadata import version
from io import TextIOWrapper

from rabbet.cli import backends, bench, cache, explain, export, generate, profile, quantize, run, tune, verify
from rabbet.cli.terminal import Result, without_nans
from rabbet.graph import Error
from rabbet.runtime.inspecting.report.text import printable_lines

_COMMANDS = (run, generate, bench, explain, profile, verify, tune, quantize, export, backends, cache)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, TextIOWrapper):
        # A name that the terminal's encoding lacks is spelt out.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if argv is None else list(argv)
    parser, commands = _parsers()
    # Only a parser without subcommands can take files and options in any order.
    named = commands.get(words[0]) if words else None
    args = named.parse_intermixed_args(words[1:]) if named else parser.parse_args(words)
    try:
        result: Result = args.execute(args)
        if text := json.dumps(without_nans(result.data), indent=2) if args.json else result.text:
            print(text, flush=True)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (Error, OSError, MemoryError) as error:
        print(f"rabbet: error: {printable_lines(str(error) or 'out of memory')}", file=sys.stderr)
        return 1
    return result.status


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    parser = ArgumentParser(
        prog="rabbet",
        description="Run ONNX, TFLite and .rabbet models, and see what they do.",
        epilog="`rabbet COMMAND --help` gives a command's options, with examples.",
    )
    parser.add_argument("--version", action="version", version=f"rabbet {version('rabbet')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        description = module.__doc__ or ""
        command = subparsers.add_parser(
            module.__name__.rpartition(".")[2],
            help=description.partition("\n")[0],
            description=description,
            formatter_class=RawDescriptionHelpFormatter,
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(execute=module.execute)
        module.add_arguments(command)
    return parser, dict(subparsers.choices)
