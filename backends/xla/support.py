"""Which nodes XLA takes. It has an emitter for every primitive, so this is answered without importing JAX."""

from rabbet.graph import DType, Node, Primitive, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.dtypes import Category

_ROUNDED_AS_NUMPY = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


def is_storage(dtype: DType) -> bool:
    return dtypes.category(dtype) is Category.STORAGE


def carrier(dtype: DType) -> DType:
    """The dtype in which XLA holds a tensor. It would pack int4, so the storage types travel as their bytes."""
    return dtypes.uint8 if is_storage(dtype) else dtype


def refusal(node: Node) -> str | None:
    if not isinstance(node.op, Primitive) or not node.op.rule.__module__.startswith(p.__name__):
        return f"it has no emitter for {node.op.name}"
    if node.op is p.cast and is_storage(target := node.output.dtype):
        source = node.inputs[0].dtype
        if not (dtypes.is_integer(source) if "int" in target.name else target.name in _ROUNDED_AS_NUMPY):
            return f"it does not convert {source} to {target}"
    inner = (x for graph in node.subgraphs.values() for x in graph.nodes if isinstance(x.op, Primitive))
    return next(filter(None, map(refusal, inner)), None)
