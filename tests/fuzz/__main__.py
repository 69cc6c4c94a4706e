"""Run random graphs on each backend, and split between the backends, and print those that fail."""

import argparse
import faulthandler
import os
import sys
from tempfile import TemporaryDirectory

from rich.progress import Progress

import rabbet as rb
from tests.fuzz import open_sizes, running

parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
parser.add_argument("--graphs", type=int, default=1000, help="how many (default: %(default)s)")
parser.add_argument("--first", type=int, default=0, help="the first graph's seed (default: %(default)s)")
parser.add_argument("--backends", nargs="+", help="by default, all that can be used here")
parser.add_argument("--only", action="store_true", help="run on each of the backends alone, and in no other way")
parser.add_argument(
    "--together", action="store_true", help="run on all the backends in their order, and in no other way"
)
parser.add_argument("--open", action="store_true", help="graphs with open and computed sizes, each at several")
options = parser.parse_args()

faulthandler.enable()
names = options.backends or rb.available_backends()
chosen, failed = running.ways(names), set()
chosen = [way for way in chosen if len(way.backends) == 1 and not way.split] if options.only else chosen
chosen = [running.Way(tuple(x for x in names if x != "reference"))] if options.together else chosen
with TemporaryDirectory() as os.environ["RABBET_CACHE_DIR"], Progress(transient=True) as progress:
    task = progress.add_task("", total=options.graphs)
    for seed in range(options.first, options.first + options.graphs):
        progress.update(task, description=f"seed {seed}", completed=seed - options.first)
        for report in (open_sizes if options.open else running).failures(seed, chosen):
            failed.add(seed)
            print(report, end="\n\n", flush=True)
print(f"{len(failed)} of {options.graphs} graphs failed; each ran on: {', '.join(map(str, chosen))}")
sys.exit(bool(failed))
