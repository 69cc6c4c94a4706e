"""`InferenceSession`."""

import json
import os
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rabbet as rb
from rabbet.backends.threads import usable_cores
from rabbet.compat.onnxruntime import environment, errors, loading
from rabbet.compat.onnxruntime.binding import IOBinding
from rabbet.compat.onnxruntime.metadata import Interface, ModelMetadata, NodeArg
from rabbet.compat.onnxruntime.options import RunOptions, SessionOptions
from rabbet.compat.onnxruntime.providers import CPU, CUDA, Providers, chosen, compile_options
from rabbet.compat.onnxruntime.values import OrtDevice, OrtValue, on_host, wait_for
from rabbet.frontend.declarations import flattened

Feed = Mapping[str, Any]


class _Fetch(NamedTuple):
    """How to get some of the outputs."""

    names: tuple[str, ...]
    signature: str | None
    """The model's entry point that computes just those."""
    are_tensors: bool


class InferenceSession:
    """A model behind ONNX Runtime's interface. `rabbet_model` is the `rb.Model`, which can explain and profile it.

    Packages subclass this and read some of ONNX Runtime's private attributes, so the rest is private, under its names.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **tuning: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a session takes a model's path or its bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options takes rabbet's SessionOptions, not {type(sess_options)}")
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = SessionOptions() if sess_options is None else sess_options.snapshot()
        wanted = chosen(providers, provider_options) if providers else chosen(list(options.providers.items()), None)
        self._profiling_start_time_ns = time.time_ns() if options.enable_profiling else 0
        self._events: list[dict[str, Any]] | None = [] if options.enable_profiling else None
        try:
            network = loading.load(source, options)
        except rb.Error as error:
            raise errors.translated(error) from error.__cause__
        sizes = loading.fixed_sizes(network, options)
        interface = Interface(network, sizes, source)
        self._inputs_meta = [interface.input(spec.name) for spec in network.inputs]
        self._outputs_meta = [interface.output(spec.name) for spec in network.outputs]
        self._overridable_initializers = [interface.input(spec.name) for spec in network.overridable]
        self._model_meta, self._network = ModelMetadata.of(network), loading.as_fed(network, sizes)
        self._required = {x.name for x in self._inputs_meta if not x.type.startswith("optional")}
        self._fetching = threading.Lock()
        self._compile(wanted)

    def _compile(self, providers: Providers) -> None:
        options = self._sess_options
        may_use_cpu = options.entries.get("session.disable_cpu_ep_fallback") != "1"
        if not may_use_cpu and list(providers) == [CPU]:
            raise errors.Fail.of("session.disable_cpu_ep_fallback is set, and there is no other provider")
        threads = options.intra_op_num_threads if options.use_per_session_threads else environment.shared_threads
        where = compile_options(providers, may_use_cpu=may_use_cpu)
        try:
            model = rb.compile(self._network, threads=min(threads, usable_cores()) if threads > 0 else None, **where)
        except rb.Error as error:
            raise errors.translated(error) from error
        model.reset(environment.seeded(self._network.initial_state))
        self.rabbet_model, self._fetches = model, dict[tuple[str, ...], _Fetch]()
        self._providers, self._provider_options = list(providers), providers
        self._device = OrtDevice(CUDA in providers, where.get("device", 0))

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> Providers:
        return self._provider_options

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        if list((wanted := chosen(providers, provider_options)).items()) != list(self._provider_options.items()):
            self._compile(wanted)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs of these names, or all. The others are not computed."""
        for x in input_feed.values():
            if type(x) is not np.ndarray:
                return list(map(on_host, self._run(output_names, self._tensors(input_feed), run_options)))
        if not self._required <= input_feed.keys():
            self._check_complete(input_feed)
        return self._run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Feed, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, InferenceSession.run(self, output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, and there call `callback(outputs, user_data, error)`. The error is text, or empty."""

        def report(future: Future[dict[str, Any]]) -> None:
            error = future.exception()
            try:
                outputs = [] if error else list(map(on_host, self._arranged(fetch, future.result())))
                callback(outputs, user_data, str(error or ""))
            except Exception:
                traceback.print_exc()

        tensors = self._tensors(input_feed)
        try:
            fetch = self._fetch(output_names, run_options)
            future = self.rabbet_model.submit(tensors, signature=fetch.signature)
        except rb.Error as error:
            (future := Future()).set_exception(error)
        future.add_done_callback(report)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding.session is not self:
            raise ValueError("this IOBinding belongs to another session")
        if not iobinding.outputs:
            raise RuntimeError("no output is bound")
        buffers = {name: x.contents for name, x in iobinding.outputs.items() if isinstance(x, OrtValue)}
        try:
            tensors = self._tensors(iobinding.inputs)
            if any(isinstance(x, OrtDevice) and x.is_cuda for x in iobinding.outputs.values()):
                # Outputs come back on the device that an input is on.
                tensors = {name: self._device.holding(x) for name, x in tensors.items()}
            results = self._run(list(iobinding.outputs), tensors, run_options, buffers or None)
        except (rb.Error, ValueError) as error:
            raise RuntimeError(f"the bound run failed: {error}") from error
        wait_for(results)
        for (name, place), x in zip(iobinding.outputs.items(), results, strict=True):
            if isinstance(place, OrtDevice):
                iobinding.results[name] = OrtValue(x if x is None or isinstance(x, list) else place.holding(x))

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)

    def end_profiling(self) -> str:
        """Write the time of each run as a Chrome trace, and give the file's name; nothing, if profiling is off."""
        events, self._events = self._events, None
        if events is None:
            return ""
        started = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self._profiling_start_time_ns / 1e9))
        name = f"{self._sess_options.profile_file_prefix}_{started}_{self._profiling_start_time_ns % 10**9}.json"
        Path(name).write_text(json.dumps(events, indent=1))
        return name

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def get_tuning_results(self) -> list[Any]:
        return []

    def _only_tunes(self, *arguments: Any, **keywords: Any) -> None:
        """ONNX Runtime's own tuning, which has no effect here."""

    enable_fallback = disable_fallback = set_tuning_results = _only_tunes
    set_ep_dynamic_options = release_captured_graph = _only_tunes

    def _run(
        self, names: Sequence[str] | None, tensors: Feed, options: RunOptions | None, buffers: Feed | None = None
    ) -> list[Any]:
        fetch = self._fetch(names, options)
        if self._device.is_cuda and int(self._provider_options[CUDA].get("user_compute_stream", 0)):
            self._synchronize()
        start = 0 if self._events is None else time.time_ns()
        try:
            outputs = self.rabbet_model.run(tensors, out=buffers, signature=fetch.signature)
        except rb.Error as error:
            raise errors.translated(error) from error
        if self._events is not None:
            times = {"ts": (start - self._profiling_start_time_ns) // 1000, "dur": (time.time_ns() - start) // 1000}
            caller = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": "Session", "name": "model_run", "ph": "X", "args": {}, **times, **caller})
        return self._arranged(fetch, outputs)

    def _arranged(self, fetch: _Fetch, outputs: Feed) -> list[Any]:
        if fetch.are_tensors:
            return [outputs[name] for name in fetch.names]
        return [self._network.declarations[name].gathered(name, outputs) for name in fetch.names]

    def _fetch(self, output_names: Sequence[str] | None, options: RunOptions | None) -> _Fetch:
        if options is not None and options.terminate:
            raise errors.Fail.of("the run was stopped, as the terminate flag is set")
        names = tuple(output_names or ())
        if (fetch := self._fetches.get(names)) is not None and not isinstance(output_names, str):
            return fetch
        if isinstance(output_names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"output_names takes a list of names, or None for all, not {output_names!r}")
        every = [x.name for x in self._outputs_meta]
        if unknown := [name for name in names if name not in every]:
            raise errors.InvalidArgument.of(f"the model has no output {unknown[0]!r}; it gives {every}")
        needed = [name for name in every if name in names or not names]
        signature = None if needed == every else repr(needed)
        with self._fetching:
            if signature is not None and signature not in self.rabbet_model.network.signatures:
                self.rabbet_model.add_signature(signature, self._network.with_outputs(needed))
        are_tensors = all(self._network.declarations[name].is_tensor for name in needed)
        self._fetches[names] = fetch = _Fetch(names or tuple(every), signature, are_tensors)
        return fetch

    def _tensors(self, feed: Feed) -> dict[str, Any]:
        """A feed as the model takes it: without `OrtValue`, and with a name for each tensor of a sequence."""
        self._check_complete(feed)
        values = {name: x.contents if isinstance(x, OrtValue) else x for name, x in feed.items()}
        return flattened(values, self._network.declarations)

    def _check_complete(self, feed: Feed) -> None:
        if missing := sorted(self._required - feed.keys()):
            raise ValueError(f"the inputs {missing} are required, and the feed has only {list(feed)}")

    def _synchronize(self) -> None:
        """Wait for all the work on the session's CUDA device, if it has one."""
        if self._device.is_cuda:
            import cupy

            cupy.cuda.Device(self._device.number).synchronize()
