"""One table of calls on ONNX Runtime and on rabbet in its place; and then where the two differ by design."""

import json
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import rabbet as rb
from rabbet.compat import onnxruntime as ours
from tests.api.compat.table import check
from tests.support.onnx_models import parse

onnxruntime.disable_telemetry_events()

X, ROWS = np.float32([[1, 2, 3], [4, 5, 6]]), np.int64([1])
FEED = {"x": X, "rows": ROWS}
CPU = "CPUExecutionProvider"


def serialized(graph, **weights):
    return parse(graph, **weights).SerializeToString()


def described():
    model = parse(
        """two (float[n, 3] x, int64[?] rows, float scale) => (float[n, 3] y, float[] picked)
        { y = Mul (x, scale) picked = Gather (x, rows) }""",
        scale=np.float32(2),
    )
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "tests", "org", "a model", "a graph"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    return model.SerializeToString()


TWO = described()
SEQUENCES = serialized(
    """g (seq(float[n]) items, optional(float[2]) maybe) => (seq(float[n]) same, bool has, optional(float[2]) back)
    { same = Identity (items) has = OptionalHasElement (maybe) back = Identity (maybe) }"""
)
SUM = serialized("g (float[n] a, float[m] b) => (float[n] y) { y = Add (a, b) }")
WEIGHTED = serialized("g (float[3] x) => (float[3] y) { y = Mul (x, w) }", w=np.float32([1, 2, 3]))


def session(ort, model=TWO, providers=None, **settings):
    return ort.InferenceSession(model, options(ort, **settings), providers)


def options(ort, **settings):
    made = ort.SessionOptions()
    made.log_severity_level = 4
    for name, value in settings.items():
        getattr(made, name)(*value) if isinstance(value, tuple) else setattr(made, name, value)
    return made


def run(ort, names=None, **changes):
    return session(ort).run(names, FEED | changes)


def ports(found):
    lists = found.get_inputs(), found.get_outputs(), found.get_overridable_initializers()
    return [[(x.name, x.type, x.shape, str(x)) for x in each] for each in lists]


def values(x, like):
    """Its values of the properties that one of ONNX Runtime's classes has."""
    found = {name: getattr(x, name) for name in dir(like) if isinstance(getattr(like, name), property)}
    return {name: str(value) if hasattr(value, "name") else value for name, value in found.items()}


def tensor(value):
    kinds = value.is_tensor(), value.is_tensor_sequence(), value.is_sparse_tensor(), value.has_value()
    about = value.device_name(), value.shape(), value.data_type(), value.element_type(), value.tensor_size_in_bytes()
    return kinds, about


def saved(name="model.onnx", model=TWO, **keywords):
    onnx.save(onnx.ModelProto.FromString(model), name, **keywords)
    return name


def with_external_data():
    Path("weights").unlink(missing_ok=True)
    return saved("outer.onnx", WEIGHTED, save_as_external_data=True, location="weights", size_threshold=0)


def asynchronously(ort, names=None, **changes):
    answers, kept = queue.Queue(), session(ort, intra_op_num_threads=2)
    feed = FEED | changes
    kept.run_async(names, feed, lambda outputs, mine, error: answers.put((outputs, mine, bool(error))), "mine")
    return answers.get(timeout=60)


def bound(ort, *outputs, x=None):
    """Bind the inputs in three ways, and each output by the arguments of `bind_output`, and run."""
    found = session(ort)
    binding, scale = found.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.array(3, "float32"))
    binding.bind_input("x", "cpu", 0, *(x or (np.float32, X.shape)), X.ctypes.data)
    binding.bind_cpu_input("rows", ROWS)
    binding.bind_ortvalue_input("scale", scale)
    for arguments in outputs:
        (binding.bind_output if len(arguments) != 2 else binding.bind_ortvalue_output)(*arguments)
    binding.synchronize_inputs()
    found.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return binding.copy_outputs_to_cpu(), [tensor(x) for x in binding.get_outputs()]


def into_a_pointer(ort, shape=(2, 3), dtype=np.float32):
    y = np.zeros(shape, dtype)
    return bound(ort, ("y", "cpu", 0, dtype, y.shape, y.ctypes.data), ("picked",)), y


def into_a_value(ort):
    y = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    return bound(ort, ("y", y)), y.numpy()


def in_place_twice(ort):
    found, x = session(ort, WEIGHTED), ort.OrtValue.ortvalue_from_numpy(np.ones(3, "float32"))
    binding = found.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", x)
    found.run_with_iobinding(binding)
    found.run_with_iobinding(binding)
    return x.numpy().copy()


def rebound(ort):
    found, results = session(ort), []
    binding = found.io_binding()
    for x in (X, np.vstack([X, -X])):
        binding.clear_binding_inputs()
        binding.clear_binding_outputs()
        binding.bind_cpu_input("x", x)
        binding.bind_cpu_input("rows", ROWS)
        binding.bind_output("y")
        found.run_with_iobinding(binding)
        results += binding.get_outputs()
    return [x.numpy().copy() for x in results]


def updated(ort, data):
    array = np.zeros((2, 3), "float32")
    value = ort.OrtValue.ortvalue_from_numpy(array)
    value.update_inplace(data)
    return array, value.data_ptr() == array.ctypes.data


def with_initializer(ort, method, source=WEIGHTED, w=(7, 8, 9)):
    value = ort.OrtValue.ortvalue_from_numpy(np.float32(w))
    arguments = ("w", value) if method == "add_initializer" else (["w"], [value])
    return session(ort, source, **{method: arguments}).run(None, {"x": X[0]})


def terminated(ort):
    stop = ort.RunOptions()
    stop.terminate = True
    return session(ort).run(None, FEED, stop)


def with_run_options(ort):
    settings = ort.RunOptions()
    settings.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return settings.get_run_config_entry("memory.enable_memory_arena_shrinkage"), session(ort).run(None, FEED, settings)


def profiled(ort):
    found = session(ort, enable_profiling=True, profile_file_prefix="times")
    found.run(None, FEED)
    events = json.loads(Path(name := found.end_profiling()).read_text())
    runs = [sorted(event) for event in events if event["name"] == "model_run"]
    return name.startswith("times_"), runs, found.get_profiling_start_time_ns() > 0


def through_the_optimized_file(ort, source, feed):
    session(ort, source, optimized_model_filepath=f"{id(ort)}.onnx")
    return session(ort, f"{id(ort)}.onnx").run(None, feed)


def subclassed(ort):
    class Counting(ort.InferenceSession):
        def __init__(self, model_path, **keywords):
            super().__init__(model_path, **keywords)
            self.model_path, self.model, self.calls = model_path, None, 0

        def run(self, *arguments):
            self.calls += 1
            return super().run(*arguments)

    found = Counting(saved(), providers=[CPU], disabled_optimizers=["ConstantFolding"])
    found.set_providers([CPU], [{}])
    found.disable_fallback()
    return found.run(None, FEED), found.calls, found.get_providers()


def later_calls_leave_results_alone(ort):
    found = session(ort)
    first = found.run(None, FEED)
    return first, found.run(["y"], FEED | {"x": -X}), found.run(None, FEED | {"x": -X})


def enums(ort):
    kinds = "GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder", "OrtAllocatorType", "OrtMemType"
    return [{name: (int(x), x.value) for name, x in getattr(ort, kind).__members__.items()} for kind in kinds]


def exceptions(ort):
    inner = vars(ort.capi.onnxruntime_pybind11_state)
    found = [name for name, x in inner.items() if isinstance(x, type) and issubclass(x, Exception)]
    return sorted(set(found) - {"Error", "StatusError", *(name for name in found if hasattr(rb, name))})


def of_a_deleted_file(ort):
    model = serialized("g (float[n, 200] x) => (float[a, b] y) { y = MatMul (x, w) }", w=np.ones((200, 100), "float32"))
    found = session(ort, saved(model=model))
    Path("model.onnx").unlink()
    return ports(found), found.run(None, {"x": np.ones((1, 200), "float32")})


def shapes_of(ort, graph):
    return ports(session(ort, serialized(graph)))


CALLS = {
    # The module
    "version": lambda ort: (type(ort.__version__).__name__, ort.get_version_string() == ort.__version__),
    "providers": lambda ort: (CPU in ort.get_available_providers(), CPU in ort.get_all_providers()),
    "settings": lambda ort: [ort.set_default_logger_severity(3), ort.disable_telemetry_events(), ort.set_seed(0)],
    "refuses a severity": lambda ort: ort.set_default_logger_severity(9),
    "enums": enums,
    "exceptions": exceptions,
    # Options
    "session options": lambda ort: values(ort.SessionOptions(), onnxruntime.SessionOptions),
    "run options": lambda ort: values(ort.RunOptions(), onnxruntime.RunOptions),
    "options that tune": lambda ort: session(
        ort,
        intra_op_num_threads=1,
        inter_op_num_threads=4,
        enable_cpu_mem_arena=False,
        enable_mem_pattern=0,
        execution_mode=ort.ExecutionMode.ORT_PARALLEL,
        graph_optimization_level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
        add_session_config_entry=("session.intra_op.allow_spinning", "0"),
    ).run(None, FEED),
    "options of a session": lambda ort: session(ort, intra_op_num_threads=1).get_session_options().intra_op_num_threads,
    "an entry": lambda ort: options(ort, add_session_config_entry=("a", "b")).get_session_config_entry("a"),
    "refuses a missing entry": lambda ort: options(ort).get_session_config_entry("a"),
    "refuses an unknown option": lambda ort: options(ort, threads=1),
    "refuses text for a count": lambda ort: options(ort, intra_op_num_threads="1"),
    "refuses a number for a level": lambda ort: options(ort, graph_optimization_level=1),
    "refuses a missing library": lambda ort: options(ort, register_custom_ops_library=("./none.so",)),
    "a size by name": lambda ort: ports(session(ort, add_free_dimension_override_by_name=("n", 2))),
    "a size by denotation": lambda ort: ports(
        session(ort, add_free_dimension_override_by_denotation=("data_batch", 2))
    ),
    "a size for no dimension": lambda ort: ports(session(ort, add_free_dimension_override_by_name=("k", 2))),
    "refuses another size": lambda ort: session(ort, add_free_dimension_override_by_name=("n", 5)).run(None, FEED),
    "an initializer": lambda ort: with_initializer(ort, "add_initializer"),
    "an external initializer": lambda ort: with_initializer(ort, "add_external_initializers", with_external_data()),
    "refuses a longer initializer": lambda ort: with_initializer(
        ort, "add_external_initializers", with_external_data(), range(4)
    ),
    "a folder for the data of bytes": lambda ort: session(
        ort,
        Path(with_external_data()).read_bytes(),
        add_session_config_entry=("session.model_external_initializers_file_folder_path", str(Path.cwd())),
    ).run(None, {"x": X[0]}),
    "the optimized file": lambda ort: through_the_optimized_file(ort, TWO, FEED),
    "the optimized file with data": lambda ort: through_the_optimized_file(ort, with_external_data(), {"x": X[0]}),
    "profiling": profiled,
    "no profiling": lambda ort: session(ort).end_profiling(),
    "a run's entries": with_run_options,
    "refuses a terminated run": terminated,
    # Loading
    "a path": lambda ort: (ort.InferenceSession(Path(saved()))._model_path, session(ort)._model_path),
    "external data": lambda ort: session(ort, with_external_data()).run(None, {"x": X[0]}),
    "a subclass": subclassed,
    "refuses a missing file": lambda ort: session(ort, "none.onnx"),
    "refuses damage": lambda ort: session(ort, TWO[:-9]),
    "refuses no bytes": lambda ort: session(ort, b""),
    "refuses a number": lambda ort: session(ort, 3),
    "a provider with options": lambda ort: session(
        ort, providers=[(CPU, {"arena_extend_strategy": "kSameAsRequested"})]
    ).get_provider_options(),
    "a provider that is not here": lambda ort: session(ort, providers=["CoreMLExecutionProvider"]).get_providers(),
    "no providers": lambda ort: session(ort, providers=[]).get_providers(),
    "refuses a malformed provider": lambda ort: ort.InferenceSession(TWO, providers=[3], enable_fallback=0),
    # Metadata
    "ports": lambda ort: ports(session(ort)),
    "ports of sequences": lambda ort: ports(session(ort, SEQUENCES)),
    "odd dimensions": lambda ort: shapes_of(
        ort, 'g (float16[-1, "?", "None"] x) => (float16[] y) { y = Identity (x) }'
    ),
    "an inferred extent": lambda ort: shapes_of(ort, "g (float[n, 2] x) => (float[a, b] y) { y = Relu (x) }"),
    "an extent beyond inference": lambda ort: shapes_of(ort, "g (bool[n] x) => (int64[?, ?] y) { y = NonZero (x) }"),
    "a deleted file": of_a_deleted_file,
    "model metadata": lambda ort: values(session(ort).get_modelmeta(), onnxruntime.ModelMetadata),
    # Running
    "all outputs": run,
    "an empty list of outputs": lambda ort: run(ort, []),
    "outputs in another order": lambda ort: run(ort, ("picked", "y")),
    "one output twice": lambda ort: run(ort, ["y", "y"]),
    "keywords": lambda ort: session(ort).run(output_names=["picked"], input_feed=FEED, run_options=None),
    "results stay": later_calls_leave_results_alone,
    "a default overridden": lambda ort: run(ort, scale=np.array(5, "float32")),
    "a vector for a scalar": lambda ort: run(ort, ["y"], scale=np.float32([5])),
    "lists": lambda ort: run(ort, x=X.tolist(), rows=[0, 1]),
    "a list of arrays": lambda ort: run(ort, x=list(X)),
    "strides": lambda ort: run(ort, x=np.asfortranarray(X)[::-1]),
    "no rows": lambda ort: run(ort, rows=ROWS[:0]),
    "a value as input": lambda ort: run(ort, x=ort.OrtValue.ortvalue_from_numpy(X)),
    "sequences": lambda ort: session(ort, SEQUENCES).run(None, {"items": [X[0], X[1, :2]], "maybe": X[0, :2]}),
    "an empty sequence": lambda ort: session(ort, SEQUENCES).run(None, {"items": [], "maybe": None}),
    "one sequence": lambda ort: session(ort, SEQUENCES).run(["same"], {"items": [X[0]]}),
    "refuses a tensor for a sequence": lambda ort: session(ort, SEQUENCES).run(None, {"items": X}),
    "refuses an unknown output": lambda ort: run(ort, ["z"]),
    "refuses one name for the outputs": lambda ort: run(ort, "y"),
    "refuses an unknown input": lambda ort: run(ort, z=X),
    "refuses a missing input": lambda ort: session(ort).run(None, {"x": X}),
    "refuses a dtype": lambda ort: run(ort, x=X.astype("float64")),
    "refuses a rank": lambda ort: run(ort, x=X[0]),
    "refuses an extent": lambda ort: run(ort, x=X[:, :2]),
    "refuses an index": lambda ort: run(ort, rows=np.int64([2])),
    "refuses sizes that clash": lambda ort: session(ort, SUM).run(None, {"a": X[0], "b": X[:, 0]}),
    "async": asynchronously,
    "async of one output": lambda ort: asynchronously(ort, ["picked"]),
    "async with a fault": lambda ort: asynchronously(ort, rows=np.int64([2])),
    # Values
    "a value": lambda ort: tensor(ort.OrtValue.ortvalue_from_numpy(X)),
    "a value of ONNX's type": lambda ort: tensor(
        ort.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.INT64)
    ),
    "a value of bfloat16": lambda ort: tensor(
        ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, "uint16"), onnx.TensorProto.BFLOAT16)
    ),
    "a value as an array": lambda ort: np.array(ort.OrtValue.ortvalue_from_numpy(X)),
    "DLPack": lambda ort: np.from_dlpack(ort.OrtValue.from_dlpack(X.copy())).tolist(),
    "an update": lambda ort: updated(ort, X),
    "refuses a shorter update": lambda ort: updated(ort, X[0]),
    "a run on values": lambda ort: [
        (tensor(y), y.numpy().copy())
        for y in session(ort).run_with_ort_values(
            None, {k: ort.OrtValue.ortvalue_from_numpy(x) for k, x in FEED.items()}
        )
    ],
    "devices": lambda ort: [(x.device_type(), x.device_id()) for x in map(ort.OrtDevice.make, ["cpu", "cuda"], [0, 1])],
    # Binding
    "bound outputs": lambda ort: bound(ort, ("picked",), ("y",)),
    "a bound input of ONNX's type": lambda ort: bound(ort, ("y",), x=(onnx.TensorProto.FLOAT, [2, 3])),
    "a bound pointer": into_a_pointer,
    "a bound value": into_a_value,
    "an input that is the output": in_place_twice,
    "binding anew": rebound,
    "refuses a buffer's shape": lambda ort: into_a_pointer(ort, shape=(3, 2)),
    "refuses a buffer's dtype": lambda ort: into_a_pointer(ort, dtype=np.float64),
    "refuses a pointer alone": lambda ort: bound(ort, ("y", "cpu", 0, None, None, X.ctypes.data)),
    "refuses no bound output": bound,
    "refuses an unknown bound output": lambda ort: bound(ort, ("z",)),
    "refuses an unknown bound input": lambda ort: session(ort).io_binding().bind_cpu_input("z", X),
    "refuses an unknown device": lambda ort: bound(ort, ("y", "abacus", 0)),
    "refuses another session's binding": lambda ort: session(ort).run_with_iobinding(session(ort).io_binding()),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_does_the_same_on_both(name):
    check(name, CALLS[name], ours, onnxruntime)


def test_an_output_that_is_not_asked_for_is_not_computed():
    (y,) = run(ours, ["y"], rows=np.int64([99]))
    assert (y == 2 * X).all()


def test_missing_operators_are_named():
    with pytest.raises(ours.capi.onnxruntime_pybind11_state.NotImplemented, match=r"local\.Odd \(x1\)"):
        session(ours, serialized("g (float[2] x) => (float[2] y) { y = local.Odd (x) }"))


def test_a_provider_that_is_left_out_is_told():
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider.*not available"):
        found = session(ours, providers=["TensorrtExecutionProvider", CPU])
    assert (found.get_providers(), found.rabbet_model.backends) == ([CPU], ["tvm-cpu", "xla", "reference"])


@pytest.mark.parametrize(
    "settings",
    [
        {"add_session_config_entry": ("ep.context_enable", "1")},
        {"add_session_config_entry": ("session.disable_cpu_ep_fallback", "1")},
        {"optimized_model_filepath": "model.ort"},
        {"add_external_initializers_from_files_in_memory": (["weights"], [b""], [0])},
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(settings):
    with pytest.raises(rb.Error, match="ONNXRuntimeError"):
        session(ours, **settings)


def test_a_seed_chooses_the_random_numbers():
    def drawn(seed):
        ours.set_seed(seed)
        return session(ours, serialized("g () => (float[4] y) { y = RandomUniform <shape = [4]> () }")).run(None, {})[0]

    assert drawn(7).tolist() == drawn(7).tolist() != drawn(0).tolist()
