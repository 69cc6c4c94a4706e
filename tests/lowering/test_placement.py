"""Which backend gets each node, and the reasons that are kept."""

import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.frontend import sizes
from rabbet.graph import TensorType, dtypes
from rabbet.lowering.backend import Backend, Claim, Fit
from rabbet.lowering.options import Options
from rabbet.lowering.pipeline import lower
from tests.support import program_of, random


def backend(name, well="", can="", **traits):
    """A backend that answers from two lists of operators, and compiles nothing."""

    class Answers(Backend):
        def refusal(self, node):
            return None if node.op.name in f"{well} {can}".split() else f"it has no {node.op.name}"

        def claim(self, group):
            claim = super().claim(group)
            return Claim(Fit.CAN, "it is slow", claim.nodes) if group[0].op.name in can.split() else claim

        compile = None

    return type(name, (Answers,), {"name": name, **traits})()


def lowered(function, *backends, shape=(4, 8)):
    program = program_of(rb.trace(function), x=TensorType(shape, dtypes.float32))
    return lower(program, backends, Options(), rewrite=False)[1]


def regions(*args, **options):
    return [(x.backend.name, " ".join(n.op.name for n in x.graph.nodes)) for x in lowered(*args, **options).regions]


W = random(8, 8)


def test_a_library_keeps_its_epilogue_and_leaves_free_standing_work():
    library, fuser = backend("library", "matmul", "add maximum exp"), backend("fuser", "matmul add maximum exp")
    assert regions(lambda x: nn.relu(xp.exp(x) @ W + 1), library, fuser) == [
        ("fuser", "exp"),
        ("library", "matmul add maximum"),
    ]


def test_a_backend_may_take_the_first_part_of_a_group():
    first, second = backend("first", "matmul add"), backend("second", "tanh")
    result = lowered(lambda x: xp.tanh(x @ W + 1), first, second)
    assert [dict(result.placement[node].refused) for node in result.graph.nodes] == [
        {},
        {},
        {"first": "it has no tanh"},
    ]


def test_a_slow_kernel_on_the_device_beats_a_fast_one_across_the_bus():
    assert regions(xp.exp, backend("device", can="exp", space_name="gpu"), backend("host", "exp")) == [
        ("device", "exp")
    ]


def test_a_layer_that_nobody_takes_lists_each_refusal():
    with pytest.raises(
        rb.UnsupportedError, match=r"'tanh_1' \(tanh\) and 1 more: a: it has no tanh; b: it has no tanh"
    ):
        lowered(lambda x: xp.tanh(xp.tanh(x)), backend("a"), backend("b"))


@pytest.mark.parametrize(("rows", "count"), [(4, 1), (10**6, 3)])
def test_an_island_joins_its_neighbour_unless_it_saves_more_than_its_crossings_cost(rows, count):
    fast = backend("fast", "slice exp", throughput=1e10)
    general = backend("general", "slice exp cumulative", throughput=1e9, overhead=2e-5)

    def function(x):
        return xp.cumulative_sum(xp.exp(xp.cumulative_sum(x, axis=0)[::-1]), axis=1)

    assert len(regions(function, fast, general, shape=(rows, 8))) == count


def test_an_anchor_waits_for_what_its_epilogue_reads_from_another_backend():
    def function(x):
        y = xp.exp(x)
        return y @ W + xp.tanh(y)

    found = regions(function, backend("a", "exp matmul add"), backend("b", "tanh"))
    assert found == [("a", "exp"), ("b", "tanh"), ("a", "matmul add")]


def test_a_slice_of_a_stored_tensor_waits_for_the_anchor_that_reads_it():
    def function(x):
        y = xp.exp(x)
        return xp.tanh(y)[:, :2] @ y[:2]

    found = regions(function, backend("a", "exp slice matmul"), backend("b", "tanh"))
    assert found == [("a", "exp"), ("b", "tanh"), ("a", "slice slice matmul")]


def test_a_slice_that_gives_a_size_waits_for_nothing():
    def function(x):
        counts = xp.astype(xp.tanh(x)[0], xp.int64)
        (length,) = sizes.bind(counts[:1].value, [(0, 8)])
        return xp.arange(length), counts + counts

    found = regions(function, backend("b", "tanh"), backend("a", "cast slice reshape add maximum iota"))
    assert [name for name, operators in found if "slice" in operators] == ["a"]


def test_independent_branches_make_few_regions():
    def function(x):
        return xp.tanh(xp.exp(x)), xp.tanh(xp.sin(x))

    assert regions(function, backend("a", "exp sin"), backend("b", "tanh")) == [("a", "exp sin"), ("b", "tanh tanh")]
