"""Whether rabbet can run a subgraph: its operators, their versions and options, its tensors, and the limits."""

from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from rabbet.frontend import custom
from rabbet.frontend.tflite import known, schema
from rabbet.frontend.tflite.model import Model, Operator, Subgraph
from rabbet.frontend.tflite.operators.custom import flexible_options, users_operator
from rabbet.frontend.tflite.storage import PACKED_BITS
from rabbet.frontend.tflite.table import OPERATORS, Entries, Entry
from rabbet.graph import ModelError, UnsupportedError

_MAX_NESTING = 8
_MAX_LAYERS = 2**20


def entries_for(model: Model) -> Entries:
    """What builds each of a model's operators. A user's function may stand for a custom one, or one that we lack."""
    builtins, entries = set(schema.names("BuiltinOperator").values()), {}
    for op, is_custom in {(x.op, x.is_custom) for subgraph in model.subgraphs for x in subgraph.operators}:
        # A custom operator may have a builtin one's name, and another meaning.
        ours = OPERATORS.get(op) if is_custom != (op in builtins) else None
        if (is_custom or ours is None) and (function := custom.find(op)):
            entries[op, is_custom] = Entry(users_operator(function), moves=True, is_users=True)
        elif ours is not None:
            entries[op, is_custom] = ours
    return entries


def reached(model: Model, *starts: int) -> list[Subgraph]:
    """The subgraphs that running some of them may run, in the file's order."""
    return [model.subgraphs[index] for index in sorted(_callees(model, *starts))]


def check(model: Model, start: int, entries: Entries) -> None:
    """Raise unless a subgraph, and all that it calls, can be built."""
    _check_limits(model, start)
    subgraphs = reached(model, start)
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    if missing := Counter(x.op for x in operators if (x.op, x.is_custom) not in entries):
        listing = ", ".join(f"{op} ({count})" for op, count in missing.most_common())
        raise UnsupportedError(
            f"it uses operators that rabbet lacks: {listing}. Define each with rb.custom_operator, or, if the file "
            "was compiled for an accelerator, load the model that it was compiled from"
        )
    for subgraph in subgraphs:
        _refuse_unknown("a subgraph", *subgraph.unknown)
        _check_tensors(subgraph)
        for operator in subgraph.operators:
            _check_operator(operator, subgraph, entries[operator.op, operator.is_custom])


def _callees(model: Model, *starts: int) -> dict[int, set[int]]:
    callees: dict[int, set[int]] = {}
    pending = list(starts)
    while pending:
        if (index := pending.pop()) not in callees:
            callees[index] = {callee for operator in model.subgraphs[index].operators for callee in operator.subgraphs}
            pending += callees[index]
    return callees


def _check_limits(model: Model, start: int) -> None:
    callees = _callees(model, start)
    depths: dict[int, int] = {}
    sizes: dict[int, int] = {}
    try:
        for index in TopologicalSorter(callees).static_order():
            depths[index] = 1 + max((depths[callee] for callee in callees[index]), default=0)
            sizes[index] = sum(1 + sum(map(sizes.__getitem__, x.subgraphs)) for x in model.subgraphs[index].operators)
    except CycleError:
        raise ModelError("a subgraph calls itself") from None
    if depths[start] > _MAX_NESTING:
        raise UnsupportedError(f"its subgraphs nest {depths[start]} deep, and the limit is {_MAX_NESTING}")
    if sizes[start] > _MAX_LAYERS:
        raise UnsupportedError(f"it has {sizes[start]} layers, counting every call, and the limit is {_MAX_LAYERS}")


def _check_tensors(subgraph: Subgraph) -> None:
    used = [i for x in subgraph.operators for i in (*x.inputs, *x.outputs) if i >= 0]
    ends = {*subgraph.inputs, *subgraph.outputs}
    for index in (*subgraph.inputs, *subgraph.outputs, *used):
        tensor = subgraph.tensors[index]
        _refuse_unknown(f"tensor {tensor.name!r}", *tensor.unknown)
        if tensor.dtype is None or (tensor.type in PACKED_BITS and tensor.data is None):
            raise UnsupportedError(f"tensor {tensor.name!r} is {tensor.type}, which rabbet cannot compute with")
        if tensor.blocks is not None and (tensor.data is None or index in ends):
            raise UnsupportedError(f"tensor {tensor.name!r} is quantised in blocks, which only weights can be")
    for tensor in (subgraph.tensors[i] for x in subgraph.operators for i in x.intermediates):
        _refuse_unknown(f"tensor {tensor.name!r}", *tensor.unknown)


def _check_operator(operator: Operator, subgraph: Subgraph, entry: Entry) -> None:
    layer = f"layer {operator.name!r} ({operator.op})"
    # A user's function is given all the options, and answers for them.
    _refuse_unknown(layer, *operator.unknown, *(() if entry.is_users else _unknown_options(operator)))
    if entry.blockwise is None and any(subgraph.tensors[i].blocks for i in operator.inputs if i >= 0):
        raise UnsupportedError(f"{layer} cannot take weights in blocks; quantise them for each channel instead")


def _unknown_options(operator: Operator) -> Iterator[str]:
    if operator.version > known.NEWEST_VERSIONS.get(operator.op, 1):
        yield f"version {operator.version}"
    if operator.op in known.CUSTOM_OPTIONS:
        keys = (flexible_options(operator.custom_options or b"") or {}).keys() - known.CUSTOM_OPTIONS[operator.op]
        # TensorFlow's notes for its converter start with an underscore.
        yield from (f"the option {key}" for key in sorted(keys) if not key.startswith("_"))
    if (table := operator.options_table) is None:
        return
    if table != known.OPTIONS_TABLES.get(operator.op):
        # Converters attach another operator's table here and there, which is harmless if it is blank.
        if operator.given_options or any(operator.options.values()):
            yield f"options of the type {table}"
        return
    yield from (f"the option {name}" for name in sorted(operator.given_options - known.FIELDS[table]))
    for name, value in operator.options.items():
        if name in known.ENUM_VALUES and isinstance(value, int) and value not in known.ENUM_VALUES[name]:
            yield f"{name} = {value}"


def _refuse_unknown(subject: str, *unknown: str) -> None:
    if unknown:
        raise UnsupportedError(f"{subject} has {' and '.join(unknown[:3])}, which rabbet does not know")
