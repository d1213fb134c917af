"""Finds the first line of the user's model at which an exported file departs from PyTorch.

The module is exported once more with the result of every operation as an output, and both sides run the same sample.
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
from ortcheck.torch import child_process, culprit, noise
from ortcheck.torch.attempts import Exporter, Strategy
from ortcheck.torch.call import Call, real_tensors
from ortcheck.torch.pairs import name_of
from ortcheck.torch.reference import TorchSample

_MAX_ELEMENTS = 1 << 26  # of all results together; later operations are not watched


def describe(
    exporter: Exporter, strategy: Strategy, sample: TorchSample, runtime: Runtime, timeout: float
) -> str | None:
    """Such as `in module 'head' (Head) at model.py:12`. None if the place cannot be found."""
    path = runtime.folder / "watched.onnx"
    with contextlib.suppress(child_process.StoppedError, UncheckedError, UsageError):
        recording = child_process.run(partial(_record, exporter, strategy, sample, path), timeout)
        if recording is None:
            return None
        model = load(path, runtime.folder)
        inputs = trial.Sample("", {name: sample.inputs[name].numpy(force=True) for name in model.index.inputs})
        outputs = runtime.run_afresh(model, [inputs]).outputs(inputs)
        if outputs is not None:
            in_order = [outputs[name] for name in model.index.outputs]
            return _first_departure(recording, dict(zip(recording.exported, in_order, strict=False)))
    return None


_Places = dict[str, str | None]
"""Where each step of a run is in the user's code, in the order in which they ran. The model's outputs have no place."""


@dataclass(frozen=True)
class _Recording:
    """The steps of one run in PyTorch and of one trace. A step is one result of one operation, under a key."""

    in_pytorch: _Places
    in_trace: _Places
    values: dict[str, Array]
    """PyTorch's, for the steps that can be compared."""
    margins: dict[str, float]
    exported: list[str]
    """The steps that the file's outputs stand for."""

    def agrees(self, step: str, got: Any) -> bool:
        want = self.values[step]
        return difference_of(want, got).size <= VISIBLE or close(want, got, self.margins[step], 0)


def _first_departure(recording: _Recording, exported: dict[str, Any]) -> str | None:
    last_right = None
    for step, place in recording.in_pytorch.items():
        if step not in exported:
            continue
        if recording.agrees(step, exported[step]):
            last_right = step
        elif missed := _first_not_in(recording.in_trace, _between(recording.in_pytorch, last_right, step)):
            return f"{missed}, which the trace does not enter: it is scripted, or a branch that the example skips"
        elif extra := _first_not_in(recording.in_pytorch, _between(recording.in_trace, last_right, step)):
            return f"{extra}, which PyTorch skips on this sample: the trace froze a branch or a loop"
        else:
            return place
    return None


def _between(run: _Places, start: str | None, end: str) -> _Places:
    """The steps after one and before another. Without `start`, from the first."""
    steps = list(run)
    first = steps.index(start) + 1 if start else 0
    return {step: run[step] for step in steps[first : steps.index(end)]}


def _first_not_in(other_run: _Places, steps: _Places) -> str | None:
    return next((place for step, place in steps.items() if step not in other_run), None)


def _record(exporter: Exporter, strategy: Strategy, sample: TorchSample, path: Path) -> _Recording | None:
    """In a child process: run PyTorch, and write the file that gives the same steps."""
    call = exporter.call
    call.module.eval()
    watched = _WatchedCall(call.module, call.args, call.kwargs)

    def run() -> dict[str, Tensor]:
        with torch.no_grad():
            return watched.outputs([tensor.clone() for tensor in sample.inputs.values()])

    results = run()
    in_pytorch = watched.runs[-1].places
    margins = noise.margins(run, results)
    values = {step: results[step].numpy(force=True) for step in margins}

    traced = _WatchedCall(call.module, call.args, call.kwargs, only=values.keys())
    unnamed = [replace(other, outputs={}) for other in exporter.samples]
    input_axes = {name: axes for name, axes in exporter.axes.items() if name in sample.inputs}
    attempt = replace(exporter, call=traced, samples=unnamed, axes=input_axes).attempt(strategy, path)
    if attempt.failure or not traced.runs:  # a scripted module is exported without a call
        return None
    trace = traced.runs[-1]
    return _Recording(in_pytorch, trace.places, values, margins, list(trace.results))


@dataclass(frozen=True)
class _WatchedCall(Call):
    """A call whose outputs are the results of its operations, and then the module's own."""

    only: Collection[str] | None = None
    runs: deque["_Watcher"] = field(default_factory=lambda: deque(maxlen=1))
    """The latest."""

    def outputs(self, inputs: Sequence[Tensor], names: Sequence[str] = ()) -> dict[str, Tensor]:
        watcher = _Watcher(self.module, self.only)
        with watcher:
            own = super().outputs(inputs)
        for name, tensor in own.items():
            watcher.add(name, None, tensor)
        self.runs.append(watcher)
        return watcher.results


class _Watcher(TorchFunctionMode):
    """Keeps a copy of each float tensor that an operation gives, under a key that a trace arrives at too."""

    def __init__(self, root: nn.Module, only: Collection[str] | None) -> None:
        super().__init__()
        self.places: _Places = {}
        self.results: dict[str, Tensor] = {}
        self._locator = culprit.Locator(root)
        self._only = only
        self._visits: Counter[str] = Counter()
        self._elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = name_of(func)
        if "empty" in operation:  # it holds stray memory
            return result
        written = args[0] if operation == "__setitem__" else result
        for tensor in real_tensors(written):
            # In a trace, arithmetic on sizes gives tensors too. Those are integers or scalars.
            if tensor.is_floating_point() and tensor.dim():
                place = self._locator.running(list(traceback.walk_stack(sys._getframe()))[::-1])
                site = f"{operation} {place}"
                self._visits[site] += 1
                self.add(f"{site}, visit {self._visits[site]}", place, tensor)
        return result

    def add(self, step: str, place: str | None, result: Tensor) -> None:
        """Note a step, and keep its result if that is wanted."""
        self.places[step] = place
        if self._only is None:
            self._elements += result.numel()
            is_wanted = self._elements <= _MAX_ELEMENTS
        else:
            is_wanted = step in self._only
        if is_wanted:
            self.results[step] = result.clone()
