"""Show where each layer runs and why, what is fused and copied, and how much memory is needed.

rabbet explain model.onnx
rabbet explain model.onnx --details --backends xla,reference
rabbet explain model.onnx --source /encoder/Conv_3
rabbet explain model.onnx --html plan.html --dot plan.dot
"""

from argparse import ArgumentParser, Namespace

from rabbet.cli import job
from rabbet.cli.terminal import Result, write
from rabbet.graph import InputError


def add_arguments(parser: ArgumentParser) -> None:
    job.add_arguments(parser)
    add = parser.add_argument_group("report").add_argument
    add("-d", "--details", action="store_true", help="list every region, kernel and layer")
    add("--source", nargs="?", const="", metavar="LAYER", help="show the generated source: all, or one layer's")
    add("--html", type=job.destination, metavar="FILE", help="write a page with the graph and the arena's layout")
    add("--dot", type=job.destination, metavar="FILE", help="write the graph for Graphviz")


def execute(args: Namespace) -> Result:
    task = job.Job.load(args)
    with task.compile() as model:
        report = model.explain(task.inputs)
    if args.html:
        write(args.html, report.to_html(task.title))
    if args.dot:
        write(args.dot, report.to_dot())
    text, data = report.details() if args.details else str(report), report.to_dict()
    if args.source is not None:
        layer = args.source or None
        if not (kernels := report.kernels_of(layer)) and layer:
            raise InputError(f"no kernel holds a layer {layer!r}; --details lists the layers")
        text = f"{text}\n\n{report.sources(layer)}"
        for kernel, entry in zip(report.plan.launches, data["kernels"], strict=True):
            if kernel in kernels:
                entry["source"] = report.plan.code[kernel.code].source()
    return Result(text, data)
