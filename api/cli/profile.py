"""Show where a model's time goes, kernel by kernel, in its own layer names.

rabbet profile model.onnx
rabbet profile model.onnx --trace trace.json --html profile.html
"""

from argparse import ArgumentParser, Namespace

from rabbet.cli import job
from rabbet.cli.terminal import Result, note, write


def add_arguments(parser: ArgumentParser) -> None:
    job.add_arguments(parser)
    add = parser.add_argument_group("report").add_argument
    add("--runs", type=job.count, default=20, metavar="N", help="take the median of this many; default: 20")
    add("-d", "--details", action="store_true", help="list every step, not only the slowest")
    add("--trace", type=job.destination, metavar="FILE", help="write a Chrome trace, for ui.perfetto.dev")
    add("--html", type=job.destination, metavar="FILE", help="write a page with the graph and a timeline")


def execute(args: Namespace) -> Result:
    task = job.Job.load(args)
    with task.compile() as model:
        note(f"timing {args.runs} runs")
        profile = model.profile(task.inputs, runs=args.runs)
    if args.trace:
        write(args.trace, profile.to_chrome_trace())
    if args.html:
        write(args.html, profile.to_html(task.title))
    return Result(profile.details() if args.details else str(profile), profile.to_dict())
