"""What a library says of its inputs and outputs, and the header and the module that its callers get."""

import keyword
import re
import sys
from dataclasses import dataclass, replace
from importlib.resources import files

from rabbet.backends.tvm.cpu.machine import MOST_EXPORTED_THREADS
from rabbet.frontend.network import labels_of
from rabbet.graph import InputError, Role, Spec, TensorType, UnsupportedError, dims, dtypes
from rabbet.runtime.exporting.plans import Plans

SIGNATURE = "Written by `rabbet export`"
"""In the first line of the header and of the module."""

# With these, the library or one of its functions would have the name of one of the C library's.
_TAKEN = frozenset({"c", "m", "dl", "rt", "pthread", "timer", "epoll", "numpy"})


def template(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text("utf-8")


def check_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII)):
        raise InputError(f"the name {name!r} is not up to 64 ASCII letters, digits and underscores, from a letter")
    if keyword.iskeyword(name) or name in sys.stdlib_module_names or name in _TAKEN:
        raise InputError(f"the name {name!r} is taken by Python or by the C library; choose another")


def c_string(text: str) -> str:
    """A literal in which nothing but plain characters stands as itself, so that it is text in a comment too."""
    data = text.encode(errors="surrogatepass")
    return '"' + re.sub(rb"[^\w .,:;'()\[\]<>=+-]", lambda x: b"\\%03o" % x[0][0], data).decode() + '"'


@dataclass(frozen=True)
class Interface:
    inputs: list[Spec]
    outputs: list[Spec]
    max_rank: int

    @classmethod
    def of(cls, made: Plans) -> "Interface":
        network, plans = made.network, made.plans
        results = [{x.name: x.tensor.type for x in plan.exits if x.role is Role.OUTPUT} for plan in plans]
        inputs, declared = list(network.declared.values()), {x.name: x for x in network.outputs}
        labels = {n for x in inputs for n in x.shape or ()}
        named = [x for x in plans[0].start.symbols if x.name in labels]
        outputs = [_output(declared.get(name, Spec(name)), [x[name] for x in results], named) for name in results[0]]
        if not outputs:
            raise InputError("the network has no outputs")
        for spec in (*inputs, *outputs):
            if spec.dtype is None or dtypes.category(spec.dtype) is dtypes.Category.STORAGE:
                raise UnsupportedError(f"{spec.name!r} is {spec}, and an exported model takes and gives no such type")
        ranks = [*(len(x.shape or ()) for x in inputs), *(x.ndim for found in results for x in found.values())]
        return cls(inputs, outputs, max(1, *ranks))

    def header(self, name: str) -> str:
        prefix, lines = name.upper(), []
        for side, specs in (("INPUT", self.inputs), ("OUTPUT", self.outputs)):
            lines.append(f"#define {prefix}_{side}S {len(specs)}")
            lines += [
                f"#define {prefix}_{side}_{n}_NAME {c_string(x.name)} /* {c_string(str(x).replace('?', '_'))[1:-1]} */"
                for n, x in enumerate(specs)
            ]
        lines.append(f"#define {prefix}_MAX_RANK {self.max_rank}")
        lines.append(f"#define {prefix}_MAX_THREADS {MOST_EXPORTED_THREADS}")
        text = re.sub(r"\bMODEL(?=_)", prefix, re.sub(r"\bmodel(?=_)|(?<=lib)model", name, template("model.h")))
        return text.replace("/* The model's own definitions */", "\n".join(lines))

    def module(self, name: str) -> str:
        """It learns all about the model from the library, and so holds no text of the model's."""
        return template("model.py").replace('_NAME = "model"', f'_NAME = "{name}"')


def _output(declared: Spec, types: list[TensorType], named: list[dims.Symbol]) -> Spec:
    """An output, as far as all plans agree on it."""
    first = types[0]
    if any(x.ndim != first.ndim for x in types):
        return replace(declared, shape=None, dtype=first.dtype)
    shape = [
        label if isinstance(label, str) or all(dims.same(x.shape[axis], first.shape[axis]) for x in types) else None
        for axis, label in enumerate(labels_of(first.shape, named))
    ]
    return replace(declared, shape=tuple(shape), dtype=first.dtype)
