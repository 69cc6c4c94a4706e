"""Search for faster kernels for a model on this machine, and keep them for later compiles.

rabbet tune model.onnx --budget 5m
rabbet tune model.onnx --level exhaustive --export records.json
rabbet cache import records.json        on another machine of the same kind
"""

from argparse import ArgumentParser, Namespace

import rabbet as rb
from rabbet.cli import job
from rabbet.cli.terminal import Result, note, working
from rabbet.runtime.tuning.run import LEVELS


def add_arguments(parser: ArgumentParser) -> None:
    job.add_arguments(parser)
    add = parser.add_argument_group("tuning").add_argument
    add("--budget", type=job.seconds, default=60.0, metavar="TIME", help="how long to search: 90s, 5m; default: 60s")
    add("--level", choices=LEVELS, default="normal", help="all but rapid need rabbet[tuning]; default: normal")
    add("--export", type=job.destination, metavar="FILE", help="afterwards, write all tuning records to a file")


def execute(args: Namespace) -> Result:
    task = job.Job.load(args)
    with task.compile() as model, working(f"tuning {task.title}") as progress:
        result = rb.tune(model, task.inputs, budget=args.budget, level=args.level, progress=progress)
    if args.export:
        rb.export_records(args.export)
        note(f"wrote {args.export}")
    return Result(str(result), result.to_dict(), 130 if result.interrupted else 0)
