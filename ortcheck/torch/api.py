"""One export, read top to bottom: ask PyTorch, try each strategy until a file passes, move it into place."""

import contextlib
import inspect
import os
import tempfile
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
from ortcheck.torch.verify import ON_FINISHED_FILE, Verifier, renamed
from ortcheck.torch.workarounds import Workaround

_LONGEST_WAIT = 1_000_000  # seconds; the system counts milliseconds in 32 bits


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
    """Write `module(*args, **kwargs)` to `path` as an ONNX model that matches PyTorch, and return its report.

    The file is checked at the example's size, at other sizes of each dynamic axis, which `dim` can choose, and on
    silence. `timeout` limits each attempt and each trial, in seconds. Other keywords are the usual ones of
    `torch.onnx.export`, such as `opset_version` and `dynamic_shapes`, or go to `ortcheck.check`. The report's notes say
    how the file was made.

    Raises `ValueError` for bad arguments, and `RuntimeError` if nothing works; `path` is then left as it was.
    """
    module = _checked_module(keywords.either("module", module, "model", options))
    target = _checked_path(keywords.either("path", path, "f", options))
    opset = keywords.either("opset", opset, "opset_version", options)
    further = keywords.sort(options, [*inspect.signature(export).parameters, "opset_version"])
    if not 0 < timeout <= _LONGEST_WAIT:
        raise UsageError(f"timeout cannot be {timeout}; give a number of seconds above 0 and up to {_LONGEST_WAIT}.")
    for_check = {"timeout": timeout, "tool": "none", **further.for_check}

    targets = Targets.find(target, for_check, opset or USUAL_OPSET)
    notes = _notes_on_opset(targets, opset)

    call = Call(module, args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    interface = answers.Interface(input_names or (), output_names or (), dynamic_axes or {}, further.dynamic_shapes)
    pytorch = answers.ask_pytorch(call, interface, dim or {}, targets.settings)
    exporter = Exporter(pytorch.call, pytorch.at_each_size, pytorch.axes, targets.opset, further.for_exporter)

    with _staging(target) as scratch:
        verifier = Verifier(pytorch.samples, scratch, for_check)
        search = ExportSearch(exporter, verifier, targets, timeout)
        exported = search.first_that_passes(_strategies(module, further), target.name)
        report: Report = renamed(exported.report, {str(exported.file): str(target)})
        _move_into_place(exported.file, target)
        if any(options.get(keyword) for keyword in ON_FINISHED_FILE):
            report = verifier.check(target, out=options.get("out") or scratch / "results")

    notes = [*exported.notes, *notes, *pytorch.notes]
    results = [replace(result, notes=[*notes, *result.notes]) for result in report.results]
    return replace(report, results=results)


def _checked_module(module: Any) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise UsageError(f"cannot export a {type(module).__name__}; wrap it in a torch.nn.Module.")
    return module


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"export writes a file, so path cannot be a {type(path).__name__}; give the name of a file.")
    if Path(path).is_dir():
        raise UsageError(f"{path} is a folder; give the name of a file.")
    return Path(path)


def _notes_on_opset(targets: Targets, asked_for: int | None) -> list[str]:
    """An opset that the user chose is never lowered behind their back."""
    if targets.limited_by is None:
        return []
    limit = f"onnxruntime {targets.limited_by} loads no opset above {targets.opset}"
    if asked_for:
        raise ExportError(f"{limit}, so nothing was written; ask for opset {targets.opset} or lower, or for none.")
    return [f"Chose opset {targets.opset}, as {limit}."]


def _strategies(module: nn.Module, further: keywords.Keywords) -> list[Strategy]:
    """Those that can work and that the user allows, in the order in which to try them."""
    by_torchscript = [strategy for strategy in STRATEGIES if not strategy.dynamo]
    by_dynamo = [strategy for strategy in STRATEGIES if strategy.dynamo]
    if isinstance(module, torch.jit.ScriptModule):  # dynamo takes none
        return by_torchscript
    if not further.optimize:
        by_dynamo = [strategy for strategy in by_dynamo if Workaround.NO_OPTIMIZER in strategy.workarounds]
    if further.dynamo:
        return by_dynamo + by_torchscript
    return by_torchscript + by_dynamo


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


def _move_into_place(file: Path, target: Path) -> None:
    """The weights go first, so that the model is never there without them."""
    weights = file.with_name(f"{file.name}.data")
    if weights.exists():
        weights.replace(target.with_name(weights.name))
    file.replace(target)
