"""One export, read top to bottom: ask PyTorch, try each strategy until a file passes, move it into place."""

import contextlib
import inspect
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ortcheck.api import AnyPath, Report, check
from ortcheck.errors import UsageError, suggest
from ortcheck.torch import child_process
from ortcheck.torch.attempts import STRATEGIES, Attempt, Exporter, Strategy
from ortcheck.torch.call import Call, DynamicAxes, axes_of, check_names
from ortcheck.torch.reference import Reference, Sample, example_sizes
from ortcheck.torch.verify import ON_FINISHED_FILE, Verifier, renamed, why_not
from ortcheck.torch.workarounds import Workaround

logger = logging.getLogger(__name__)

# Keywords of `check` that an export sets itself, or has no use for.
_NOT_PASSED_ON = {"model", "inputs", "expected", "no_fix", "session"}
_LONGEST_WAIT = 1_000_000  # seconds; the system counts milliseconds in 32 bits


class ExportError(RuntimeError):
    """No strategy gave a file that passes. The message has a line for each."""


def export(
    module: nn.Module,
    args: Any,
    path: AnyPath,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset: int = 20,
    dim: Mapping[str, int | Sequence[int]] | None = None,
    timeout: float = 300,
    **options: Any,
) -> Report:
    """Write `module(*args, **kwargs)` to `path` as an ONNX model that matches PyTorch, and return its report.

    The file is checked at the example's size and at other sizes of each dynamic axis, which `dim` can choose. `timeout`
    limits each attempt and each trial, in seconds. Other keywords go to `ortcheck.check`. The report's notes say how
    the file was made.

    Raises `ValueError` for bad arguments, and `RuntimeError` if nothing works; `path` is then left as it was.
    """
    target = Path(path)
    declared = dynamic_axes or {}
    _check_usage(module, target, timeout, options)
    positional = args if isinstance(args, tuple) else (args,)
    call = Call(module, positional, dict(kwargs or {}))

    samples = _ask_pytorch(call, input_names or (), output_names or (), declared, dim or {}, timeout)
    example = samples[0]
    exporter = Exporter(call, samples, axes_of(declared, example.inputs | example.outputs), opset)

    with _staging(target) as scratch:
        verifier = Verifier(samples, scratch, {"timeout": timeout, "tool": "none", **options})
        file, report, notes = _first_that_passes(exporter, verifier, target.name, timeout)
        report = renamed(report, {str(file): str(target)})
        _move_into_place(file, target)
        if any(options.get(keyword) for keyword in ON_FINISHED_FILE):
            report = verifier.check(target, out=options.get("out") or scratch / "results")

    notes += _coverage_notes(samples)
    results = [replace(result, notes=[*notes, *result.notes]) for result in report.results]
    return replace(report, results=results)


def _check_usage(module: nn.Module, target: Path, timeout: float, options: dict[str, Any]) -> None:
    if not isinstance(module, nn.Module):
        raise UsageError(f"cannot export a {type(module).__name__}; wrap it in a torch.nn.Module.")
    if target.is_dir():
        raise UsageError(f"{target} is a folder; give the name of a file.")
    if not 0 < timeout <= _LONGEST_WAIT:
        raise UsageError(f"timeout cannot be {timeout}; give a number of seconds above 0 and up to {_LONGEST_WAIT}.")
    known = {*inspect.signature(check).parameters, *inspect.signature(export).parameters} - _NOT_PASSED_ON
    for name in options:
        if name not in known:
            hint = "call it 'opset'." if name == "opset_version" else suggest(name, sorted(known))
            raise UsageError(f"export has no keyword {name!r}; {hint}")


def _ask_pytorch(
    call: Call,
    input_names: Sequence[str],
    output_names: Sequence[str],
    declared: DynamicAxes,
    dim: Mapping[str, int | Sequence[int]],
    timeout: float,
) -> list[Sample]:
    """The module's own inputs and outputs at several sizes, the example first."""
    example = call.example(input_names)
    axes = axes_of(declared, example)
    labels = example_sizes(example, axes)
    wanted_sizes = {}
    for label, sizes in dim.items():
        if label not in labels:
            raise UsageError(f"dim: no input has a dynamic axis {label!r}; {suggest(label, labels)}")
        wanted_sizes[label] = [sizes] if isinstance(sizes, int) else list(sizes)

    reference = Reference(call, example, axes, output_names)
    try:
        samples = child_process.run(partial(reference.collect, wanted_sizes), timeout)
    except child_process.StoppedError as error:
        raise ExportError(f"{type(call.module).__name__} {error} in PyTorch itself, before any export.") from None
    check_names(declared, list(example), list(samples[0].outputs))
    logger.info("PyTorch ran %s on %d samples", type(call.module).__name__, len(samples))
    return samples


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """A folder beside the target, from which a file moves into place in one step."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-")
    except OSError as error:
        raise UsageError(f"cannot write to {target.parent}: {error.strerror}; choose another path.") from None
    with folder as name:
        yield Path(name)


def _first_that_passes(
    exporter: Exporter, verifier: Verifier, name: str, timeout: float
) -> tuple[Path, Report, list[str]]:
    """The first file that matches PyTorch, its report, and notes on how it was made."""
    needed: set[Workaround] = set()
    failures: dict[Strategy, str] = {}
    for planned in STRATEGIES:
        if planned.limited_to(needed) in failures:  # it differs from a failed one only in what this model does not use
            continue
        logger.info("trying %s", planned)
        start = time.perf_counter()
        file = Path(tempfile.mkdtemp(dir=verifier.folder)) / name
        attempt = _attempt_in_child(exporter, planned, file, timeout)
        needed |= attempt.needed
        strategy = planned.limited_to(needed)

        failure = attempt.failure
        if failure is None:
            report, fix_notes = verifier.check_and_fix(file)
            if not report.exit_status:
                logger.info("%s: passed in %.1f s", strategy, time.perf_counter() - start)
                tried = [f"Tried {failed}: {why}." for failed, why in failures.items()]
                return file, report, [f"Exported by {strategy}.", *attempt.notes, *fix_notes, *tried]
            failure = why_not(report)
        logger.info("%s: failed in %.1f s: %s", strategy, time.perf_counter() - start, failure)
        failures[strategy] = failure
        shutil.rmtree(file.parent, ignore_errors=True)

    module_name = type(exporter.call.module).__name__
    lines = "".join(f"\n  {failed}: {why}" for failed, why in failures.items())
    raise ExportError(f"no export of {module_name} works, so nothing was written. Tried:{lines}")


def _attempt_in_child(exporter: Exporter, strategy: Strategy, file: Path, timeout: float) -> Attempt:
    try:
        return child_process.run(partial(exporter.attempt, strategy, file), timeout)
    except child_process.StoppedError as error:
        return Attempt(needed=set(), failure=f"it {error}")


def _move_into_place(file: Path, target: Path) -> None:
    """The weights go first, so that the model is never there without them."""
    weights = file.with_name(f"{file.name}.data")
    if weights.exists():
        weights.replace(target.with_name(weights.name))
    file.replace(target)


def _coverage_notes(samples: list[Sample]) -> list[str]:
    names = "; ".join(sample.name for sample in samples)
    notes = [f"Compared with PyTorch on {names}."]
    for label, size in samples[0].sizes.items():
        if all(sample.sizes[label] == size for sample in samples):
            notes.append(f"Axis {label!r} was checked only at {size}; name other sizes that PyTorch accepts with dim.")
    return notes
