"""Check a compiled model against the reference, and name the first rewrite or kernel that is wrong.

The exit status is 3 if a fault is found.

  rabbet verify model.onnx inputs.npz
  rabbet verify model.onnx --precision float16 --reproducer fault.rabbet
"""

import shlex
from argparse import ArgumentParser, Namespace

import rabbet as rb
from rabbet.cli import job
from rabbet.cli.terminal import Result, note, working

_FAULT_FOUND = 3


def add_arguments(parser: ArgumentParser) -> None:
    job.add_arguments(parser)
    add = parser.add_argument_group("checking").add_argument
    add("--tolerance", type=job.amount, help="the relative error to accept; default: 1e-4, or 1e-2 in half precision")
    add("--reproducer", type=job.destination, metavar="FILE.rabbet", help="save the part at fault, with its inputs")


def execute(args: Namespace) -> Result:
    task = job.Job.load(args)
    with task.compile() as model, working(f"checking {task.title}"):
        verdict = rb.verify(model, task.inputs, tolerance=args.tolerance)
    if args.reproducer and (fault := verdict.fault):
        fault.reproducer.save(args.reproducer)
        backends = [fault.backend] if fault.backend else model.backends
        command = ["rabbet", "verify", str(args.reproducer), "--backends", ",".join(backends)]
        command += ["--no-optimize"] if fault.backend else ["--precision", args.precision]
        note(f"wrote {args.reproducer}; to see the fault again: {shlex.join(command)}")
    return Result(str(verdict), verdict.to_dict(), 0 if verdict.ok else _FAULT_FOUND)
