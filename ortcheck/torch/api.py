"""One export, read top to bottom: ask PyTorch, try each way until a file passes, move it into place."""

import contextlib
import inspect
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ortcheck.api import AnyPath, Report, check
from ortcheck.errors import UsageError, suggest
from ortcheck.torch import isolate
from ortcheck.torch.attempts import WAYS, Job, Outcome, Way
from ortcheck.torch.call import Call, DynamicAxes, axes_of, check_names
from ortcheck.torch.reference import Reference, Sample, example_sizes
from ortcheck.torch.remedies import Remedy
from ortcheck.torch.verify import ON_FINISHED_FILE, Verifier, renamed, why_not

_NOT_PASSED_ON = {"model", "inputs", "expected", "no_fix", "session"}
_LONGEST_WAIT = 1_000_000  # seconds; the system counts milliseconds in 32 bits


class ExportError(RuntimeError):
    """No way of exporting gave a file that passes. The message has a line for each."""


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
    target, declared = Path(path), dynamic_axes or {}
    _check_usage(module, target, timeout, options)
    call = Call(module, args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    samples = _ask_pytorch(call, input_names or (), output_names or (), declared, dim or {}, timeout)
    job = Job(call, samples, axes_of(declared, samples[0].inputs | samples[0].outputs), opset)

    with _staging(target) as scratch:
        verifier = Verifier(samples, scratch, {"timeout": timeout, "tool": "none", **options})
        file, report, notes = _first_that_passes(job, verifier, target.name, timeout)
        report = renamed(report, {str(file): str(target)})
        if (weights := file.with_name(f"{file.name}.data")).exists():
            weights.replace(target.with_name(weights.name))
        file.replace(target)
        if any(map(options.get, ON_FINISHED_FILE)):
            report = verifier.check(target, out=options.get("out") or scratch / "results")
    notes += _coverage(samples)
    return replace(report, results=[replace(result, notes=[*notes, *result.notes]) for result in report.results])


def _check_usage(module: nn.Module, target: Path, timeout: float, options: dict[str, Any]) -> None:
    if not isinstance(module, nn.Module):
        raise UsageError(f"cannot export a {type(module).__name__}; wrap it in a torch.nn.Module.")
    if target.is_dir():
        raise UsageError(f"{target} is a folder; give the name of a file.")
    if not 0 < timeout <= _LONGEST_WAIT:
        raise UsageError(f"timeout cannot be {timeout}; give a number of seconds above 0 and up to {_LONGEST_WAIT}.")
    known = {*inspect.signature(check).parameters, *inspect.signature(export).parameters} - _NOT_PASSED_ON
    if unknown := next((name for name in options if name not in known), None):
        hint = "call it 'opset'." if unknown == "opset_version" else suggest(unknown, sorted(known))
        raise UsageError(f"export has no keyword {unknown!r}; {hint}")


def _ask_pytorch(
    call: Call,
    input_names: Sequence[str],
    output_names: Sequence[str],
    declared: DynamicAxes,
    dim: Mapping[str, int | Sequence[int]],
    timeout: float,
) -> list[Sample]:
    example = call.example(input_names)
    axes = axes_of(declared, example)
    labels = example_sizes(example, axes)
    if unknown := next((label for label in dim if label not in labels), None):
        raise UsageError(f"dim: no input has a dynamic axis {unknown!r}; {suggest(unknown, labels)}")
    wanted = {label: [sizes] if isinstance(sizes, int) else list(sizes) for label, sizes in dim.items()}
    try:
        samples = isolate.run(partial(Reference(call, example, axes, output_names).collect, wanted), timeout)
    except isolate.StoppedError as error:
        raise ExportError(f"{type(call.module).__name__} {error} in PyTorch itself, before any export.") from None
    check_names(declared, list(example), list(samples[0].outputs))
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


def _first_that_passes(job: Job, verifier: Verifier, name: str, timeout: float) -> tuple[Path, Report, list[str]]:
    relevant: set[Remedy] = set()
    failures: dict[Way, str] = {}
    for way in WAYS:
        if way.narrowed(relevant) in failures:
            continue
        file = Path(tempfile.mkdtemp(dir=verifier.folder)) / name
        try:
            outcome = isolate.run(partial(job.attempt, way, file), timeout)
        except isolate.StoppedError as error:
            outcome = Outcome(set(), f"it {error}", [])
        relevant |= outcome.relevant
        way, failure = way.narrowed(relevant), outcome.failure
        if failure is None:
            report, fixes = verifier.settle(file)
            if not report.exit_status:
                tried = [f"Tried {failed}: {why}." for failed, why in failures.items()]
                return file, report, [f"Exported by {way}.", *outcome.notes, *fixes, *tried]
            failure = why_not(report)
        failures[way] = failure
        shutil.rmtree(file.parent, ignore_errors=True)
    lines = "".join(f"\n  {way}: {why}" for way, why in failures.items())
    raise ExportError(f"no export of {type(job.call.module).__name__} works, so nothing was written. Tried:{lines}")


def _coverage(samples: list[Sample]) -> list[str]:
    notes = [f"Compared with PyTorch on {'; '.join(sample.name for sample in samples)}."]
    for label, size in samples[0].sizes.items():
        if all(sample.sizes[label] == size for sample in samples):
            notes.append(f"Axis {label!r} was checked only at {size}; name other sizes that PyTorch accepts with dim.")
    return notes
