"""Finds the first line of the user's model at which an exported file diverges from PyTorch.

The module is exported once more, with every intermediate result as a graph output. PyTorch and ONNX Runtime then run
the same sample, and the results are compared in the order in which PyTorch computed them. Each result has a "key" that
is the same in the PyTorch run and in the export trace: its operation, its location in the source, and how many results
that operation has produced there so far.
"""

import contextlib
import sys
import traceback
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ortcheck.compare.metrics.difference import VISIBLE, close, difference_of
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.graph.load import load
from ortcheck.graph.walk import Array
from ortcheck.runtime import trial
from ortcheck.runtime.runner import Runtime
from ortcheck.torch import child_process, noise, source_location
from ortcheck.torch.attempts import Exporter, Strategy
from ortcheck.torch.call import Call, real_tensors
from ortcheck.torch.pairs import name_of
from ortcheck.torch.samples import TorchSample

_MAX_ELEMENTS = 1 << 26  # caps the memory of all recorded results together; later results are not compared


def describe(
    exporter: Exporter, strategy: Strategy, sample: TorchSample, runtime: Runtime, timeout: float
) -> str | None:
    """Return the first location in the user's model where an export with `strategy` diverges from PyTorch on `sample`.

    An example is `in module 'head' (Head) at model.py:12`. Returns None if no location is found: the module is
    scripted, the extra export or run fails, or the mismatch does not occur in that export.
    """
    path = runtime.folder / "watched.onnx"
    with contextlib.suppress(child_process.StoppedError, UncheckedError, UsageError):
        recording = child_process.run(partial(_record, exporter, strategy, sample, path), timeout)
        if recording is None:
            return None
        model = load(path, runtime.folder)
        inputs = trial.Sample("", {name: sample.inputs[name].numpy(force=True) for name in model.index.inputs})
        outputs = runtime.run_uncached(model, [inputs]).outputs(inputs)
        if outputs is not None:
            in_order = [outputs[name] for name in model.index.outputs]
            return _first_divergence(recording, dict(zip(recording.exported, in_order, strict=False)))
    return None


_Locations = dict[str, str | None]
"""The source location of each result of a run, by key and in execution order. None for the model's own outputs."""


@dataclass(frozen=True)
class _Recording:
    """The intermediate results that were seen in one PyTorch run and in one export trace of the same module."""

    in_pytorch: _Locations
    in_trace: _Locations
    values: dict[str, Array]
    """PyTorch's value of each result that is stable enough to compare."""
    margins: dict[str, float]
    """The absolute error that rounding noise can explain, for each result in `values`."""
    exported: list[str]
    """The key of each output of the exported file, in order."""

    def agrees(self, key: str, got: Any) -> bool:
        """Return True if ONNX Runtime's value `got` for the result `key` matches PyTorch's within tolerance."""
        want = self.values[key]
        return difference_of(want, got).size <= VISIBLE or close(want, got, self.margins[key], 0)


def _first_divergence(recording: _Recording, exported: dict[str, Any]) -> str | None:
    """Return the source location of the first result in `exported` (ONNX Runtime's) that differs from PyTorch's.

    If only one of the PyTorch run and the trace executed some code since the last matching result, that code is named
    instead, with the likely reason. Returns None if all results match, or only a final output differs.
    """
    last_matching = None
    for key, place in recording.in_pytorch.items():
        if key not in exported:
            continue
        if recording.agrees(key, exported[key]):
            last_matching = key
            continue

        run_by_pytorch = _between(recording.in_pytorch, last_matching, key)
        if untraced := _first_not_in(recording.in_trace, run_by_pytorch):
            return f"{untraced}, which was not traced: that code is scripted, or is in a branch that the example skips"
        run_by_trace = _between(recording.in_trace, last_matching, key)
        if extra := _first_not_in(recording.in_pytorch, run_by_trace):
            return f"{extra}, which PyTorch skips on this sample: tracing hard-coded a branch or a loop count"
        return place
    return None


def _between(run: _Locations, start: str | None, end: str) -> _Locations:
    """Return the entries of `run` strictly between the keys `start` and `end`. A `start` of None is the beginning."""
    keys = list(run)
    first = keys.index(start) + 1 if start else 0
    return {key: run[key] for key in keys[first : keys.index(end)]}


def _first_not_in(other_run: _Locations, locations: _Locations) -> str | None:
    """Return the source location of the first result in `locations` that `other_run` lacks, or None if it has all."""
    for key, place in locations.items():
        if key not in other_run:
            return place
    return None


def _record(exporter: Exporter, strategy: Strategy, sample: TorchSample, path: Path) -> _Recording | None:
    """Record PyTorch's intermediate results on `sample`, and export a model to `path` that outputs the same results.

    Returns None if the export fails or the module is scripted. Call this only in a child process.
    """
    call = exporter.call
    call.module.eval()
    watched = _RecordingCall(call.module, call.args, call.kwargs)

    def run() -> dict[str, Tensor]:
        with torch.no_grad():
            return watched.outputs([tensor.clone() for tensor in sample.inputs.values()])

    results = run()
    in_pytorch = watched.runs[-1].places
    margins = noise.margins(run, results)
    values = {key: results[key].numpy(force=True) for key in margins}

    traced = _RecordingCall(call.module, call.args, call.kwargs, only=values.keys())
    # This export has other outputs than the user's, so the names and dynamic axes of the outputs do not apply.
    unnamed = [replace(other, outputs={}) for other in exporter.samples]
    input_axes = {name: axes for name, axes in exporter.axes.items() if name in sample.inputs}
    attempt = replace(exporter, call=traced, samples=unnamed, axes=input_axes).attempt(strategy, path)
    if attempt.failure or not traced.runs:  # a scripted module is exported without calling `outputs`
        return None
    trace = traced.runs[-1]
    return _Recording(in_pytorch, trace.places, values, margins, list(trace.results))


@dataclass(frozen=True)
class _RecordingCall(Call):
    """A call of a module that returns the result of every operation, followed by the module's own outputs."""

    only: Collection[str] | None = None
    """The keys of the results to return. None means all results, up to `_MAX_ELEMENTS` elements in total."""
    runs: deque["_Recorder"] = field(default_factory=lambda: deque(maxlen=1))
    """The recorder of the latest run. Empty before the first run."""

    def outputs(self, inputs: Sequence[Tensor], names: Sequence[str] = ()) -> dict[str, Tensor]:
        recorder = _Recorder(self.module, self.only)
        with recorder:
            own = super().outputs(inputs)
        for name, tensor in own.items():
            recorder.add(name, None, tensor)
        self.runs.append(recorder)
        return recorder.results


class _Recorder(TorchFunctionMode):
    """A torch function mode that copies each float tensor that an operation produces, and notes its source location.

    The results are stored under keys that are the same in an ordinary run and in an export trace.
    """

    def __init__(self, root: nn.Module, only: Collection[str] | None) -> None:
        super().__init__()
        self.places: _Locations = {}
        self.results: dict[str, Tensor] = {}
        self._locator = source_location.Locator(root)
        self._only = only
        self._visits: Counter[str] = Counter()
        self._elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = name_of(func)
        if "empty" in operation:  # the result is uninitialized memory
            return result
        written = args[0] if operation == "__setitem__" else result
        for tensor in real_tensors(written):
            # Skip integers and scalars: arithmetic on sizes produces such tensors in a trace, but not in a normal run.
            if tensor.is_floating_point() and tensor.dim():
                place = self._locator.running(list(traceback.walk_stack(sys._getframe()))[::-1])
                call_site = f"{operation} {place}"
                self._visits[call_site] += 1
                self.add(f"{call_site}, visit {self._visits[call_site]}", place, tensor)
        return result

    def add(self, key: str, place: str | None, result: Tensor) -> None:
        """Record the location of the result `key`, and copy its value if it is selected or fits the size limit."""
        self.places[key] = place
        if self._only is None:
            self._elements += result.numel()
            is_wanted = self._elements <= _MAX_ELEMENTS
        else:
            is_wanted = key in self._only
        if is_wanted:
            self.results[key] = result.clone()
