"""The public `export` function, which exports a PyTorch module and verifies the ONNX file.

An export has three stages: run the module in PyTorch to get the expected outputs, try export strategies until a file
matches those outputs, and move that file to the user's path.
"""

import contextlib
import inspect
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ortcheck.api import AnyPath, Report
from ortcheck.errors import UsageError
from ortcheck.torch import answers, keywords
from ortcheck.torch.attempts import STRATEGIES, Exporter, Strategy
from ortcheck.torch.call import Call, DynamicAxes
from ortcheck.torch.search import ExportError, ExportSearch
from ortcheck.torch.targets import USUAL_OPSET, Targets
from ortcheck.torch.verify import ON_FINISHED_FILE, Verifier, renamed, why_not
from ortcheck.torch.workarounds import Workaround

_MAX_TIMEOUT = 1_000_000  # seconds; system calls take a timeout as a 32-bit number of milliseconds


def export(
    module: nn.Module | None = None,
    args: Any = (),
    path: AnyPath | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset: int | None = None,
    dim: Mapping[str, int | Sequence[int]] | None = None,
    timeout: float = 300,
    **options: Any,
) -> Report:
    """Export `module(*args, **kwargs)` to `path` as an ONNX model that matches PyTorch, and return the check's report.

    The file is compared with PyTorch on the example inputs, at other sizes of each dynamic axis (`dim` can choose
    them), and with the float inputs set to zero. `timeout` limits each export attempt and each test of the file, in
    seconds. Other keywords are either those of `torch.onnx.export`, such as `opset_version` and `dynamic_shapes`, or
    those of `ortcheck.check`. The report's notes say how the file was made.

    If no sample changes some output, the file is written with a warning, and the verdict is `unchecked`.

    Raises `ValueError` for bad arguments, and `RuntimeError` if no export matches; `path` is then left unchanged.
    """
    module = _checked_module(keywords.either("module", module, "model", options))
    target = _checked_path(keywords.either("path", path, "f", options))
    opset = keywords.either("opset", opset, "opset_version", options)
    extra = keywords.sort(options, [*inspect.signature(export).parameters, "opset_version"])
    if not 0 < timeout <= _MAX_TIMEOUT:
        raise UsageError(f"timeout cannot be {timeout}; give a number of seconds above 0 and up to {_MAX_TIMEOUT}.")
    for_check = {"timeout": timeout, "tool": "none", **extra.for_check}

    targets = Targets.find(target, for_check, opset or USUAL_OPSET)
    notes = _notes_on_opset(targets, opset)

    call = Call(module, args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    interface = answers.Interface(input_names or (), output_names or (), dynamic_axes or {}, extra.dynamic_shapes)
    expected = answers.collect_expected(call, interface, dim or {}, targets.settings)
    exporter = Exporter(expected.call, expected.at_each_size, expected.axes, targets.opset, extra.for_exporter)

    with _staging(target) as scratch:
        verifier = Verifier(expected.samples, scratch, for_check, expected.edge_cases.maybe_frozen)
        search = ExportSearch(exporter, verifier, targets, timeout)
        exported = search.first_that_matches(_strategies(module, extra), target.name)
        report: Report = renamed(exported.report, {str(exported.file): str(target)})
        _move_into_place(exported.file, target)
        # The search ignored options such as `out` and `tool`, so they need one more check of the final file.
        if any(options.get(keyword) for keyword in ON_FINISHED_FILE):
            report = verifier.check(target, out=options.get("out") or scratch / "results")
    if exported.report.exit_status:
        warnings.warn(f"{target} matches PyTorch on every sample, but {why_not(exported.report)}.", stacklevel=2)

    notes = [*exported.notes, *notes, *expected.notes]
    results = [replace(result, notes=[*notes, *result.notes]) for result in report.results]
    return replace(report, results=results)


def _checked_module(module: Any) -> nn.Module:
    """Return `module`, or raise `UsageError` if it is not a `torch.nn.Module`."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"cannot export a {type(module).__name__}; wrap it in a torch.nn.Module.")
    return module


def _checked_path(path: Any) -> Path:
    """Return `path` as a `Path`, or raise `UsageError` if it is not a path or names a folder."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"export writes a file, so path cannot be a {type(path).__name__}; give the name of a file.")
    if Path(path).is_dir():
        raise UsageError(f"{path} is a folder; give the name of a file.")
    return Path(path)


def _notes_on_opset(targets: Targets, asked_for: int | None) -> list[str]:
    """Return a note if the opset was lowered so that every target runtime can load the file, or else an empty list.

    An opset that the user chose (`asked_for`) is never lowered: `ExportError` is raised instead.
    """
    if targets.limited_by is None:
        return []
    limit = f"onnxruntime {targets.limited_by} loads no opset above {targets.opset}"
    if asked_for:
        raise ExportError(f"{limit}, so nothing was written; ask for opset {targets.opset} or lower, or omit `opset`.")
    return [f"Chose opset {targets.opset}, as {limit}."]


def _strategies(module: nn.Module, extra: keywords.Keywords) -> list[Strategy]:
    """Return the export strategies that suit this module and the user's keywords, in the order to try them."""
    by_torchscript = [strategy for strategy in STRATEGIES if not strategy.dynamo]
    by_dynamo = [strategy for strategy in STRATEGIES if strategy.dynamo]
    if isinstance(module, torch.jit.ScriptModule):  # the dynamo exporter rejects a traced or scripted module
        return by_torchscript
    if not extra.optimize:
        by_dynamo = [strategy for strategy in by_dynamo if Workaround.NO_OPTIMIZER in strategy.workarounds]
    if extra.dynamo:
        return by_dynamo + by_torchscript
    return by_torchscript + by_dynamo


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """Yield a temporary folder next to `target`, so that a finished file can be moved there with an atomic rename."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-")
    except OSError as error:
        raise UsageError(f"cannot write to {target.parent}: {error.strerror}; choose another path.") from None
    with folder as name:
        yield Path(name)


def _move_into_place(file: Path, target: Path) -> None:
    """Move the exported model `file` to `target`, together with its external data file if it has one.

    The data file is moved first, so that the model never exists at `target` without its weights.
    """
    weights = file.with_name(f"{file.name}.data")
    if weights.exists():
        weights.replace(target.with_name(weights.name))
    file.replace(target)
