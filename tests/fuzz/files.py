"""Alter the bytes of the published models, load and run the results, and print whatever is not one of our errors."""

import argparse
import faulthandler
import os
import resource
import signal
import sys
import traceback
from collections import Counter
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from rich.progress import track

import rabbet as rb
from tests.support import SHARED_MODELS, shared_model, shared_samples

_WEIGHT_BYTES = 256
_TELLING_BYTES = [0, 1, 2, 3, 4, 0x7F, 0x80, 0xFF]


def _onnx_weights(graph):
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    yield from (tensor.raw_data for tensor in (*graph.initializer, *(x.t for x in attributes)))
    for attribute in filter(lambda x: x.HasField("g"), attributes):
        yield from _onnx_weights(attribute.g)


@cache
def _original(name):
    """A model's bytes, the places of those that are not large weights, and its inputs."""
    contents = (path := shared_model(name)).read_bytes()
    if path.suffix == ".onnx":
        weights = _onnx_weights(onnx.load_from_string(contents).graph)
    else:
        weights = (bytes(x.data) for x in schema.ModelT.InitFromPackedBuf(contents).buffers if x.data is not None)
    matters = np.ones(len(contents), bool)
    for data in filter(lambda data: len(data) > _WEIGHT_BYTES, weights):
        start = contents.find(data)
        matters[start : start + len(data)] = False
    return contents, np.flatnonzero(matters), next(shared_samples(name), [[]])[0]


def altered(seed):
    """The name of a model, and its bytes with some changed, dropped or repeated. Small models are drawn most."""
    rng, paths = np.random.default_rng(seed), sorted(SHARED_MODELS.glob("*/model.*"))
    chances = np.array([path.stat().st_size ** -0.5 for path in paths])
    name = paths[rng.choice(len(paths), p=chances / chances.sum())].parent.name
    contents, places, _ = _original(name)
    data = bytearray(contents)
    for place in sorted(rng.choice(places, rng.choice([1, 1, 2, 4, 16])), reverse=True):
        match rng.choice(["bit", "byte", "word", "drop", "repeat", "cut"], p=[0.4, 0.35, 0.22, 0.01, 0.01, 0.01]):
            case "bit":
                data[place] ^= 1 << rng.integers(8)
            case "byte":
                data[place] = rng.choice([*_TELLING_BYTES, rng.integers(256)])
            case "word":
                word = rng.choice([-1, 0, 2**31 - 1, -(2**31), 1 << rng.integers(31)])
                data[place - place % 4 : place - place % 4 + 4] = np.int32(word).tobytes()
            case "drop":
                del data[place : place + rng.integers(1, 9)]
            case "repeat":
                data[place:place] = data[place : place + rng.integers(1, 65)]
            case "cut":
                del data[place + 1 :]
    return name, bytes(data)


def outcome(seed, folder, backends):
    """Whether it "ran", or the name of our error. Any other error is raised."""
    name, contents = altered(seed)
    (path := Path(folder, "model")).write_bytes(contents)
    try:
        with rb.compile(rb.load(path), backends, threads=1) as model:
            model.run({spec.name: x for spec, x in zip(model.inputs, _original(name)[2], strict=False)})
    except (rb.ModelError, rb.UnsupportedError, rb.InputError) as error:
        if isinstance(error.__cause__, MemoryError):
            raise
        return type(error).__name__
    return "ran"


class _Hang(BaseException):
    """Not an `Exception`, which an importer might blame on the file."""


def _give_up(*_):
    raise _Hang


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.files", description=__doc__)
    add = parser.add_argument
    add("--files", type=int, default=1000, help="how many (default: %(default)s)")
    add("--first", type=int, default=0, help="the first file's seed (default: %(default)s)")
    add("--backends", nargs="+", default=["reference"], help="default: reference")
    add("--seconds", type=int, default=60, help="of processor time that count as a hang (default: %(default)s)")
    add("--gigabytes", type=int, default=8, help="of memory that the process may take (default: %(default)s)")
    options, outcomes = parser.parse_args(), Counter()
    resource.setrlimit(resource.RLIMIT_DATA, (options.gigabytes << 30,) * 2)
    faulthandler.enable()
    signal.signal(signal.SIGPROF, _give_up)
    with TemporaryDirectory() as folder:
        os.environ["RABBET_CACHE_DIR"] = folder
        for seed in track(range(options.first, options.first + options.files), transient=True):
            signal.setitimer(signal.ITIMER_PROF, options.seconds)
            try:
                outcomes[outcome(seed, folder, options.backends)] += 1
            except (Exception, _Hang):
                outcomes["failed"] += 1
                print(f"seed {seed}, {altered(seed)[0]}: {traceback.format_exc(limit=-4)}", flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(dict(outcomes))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
