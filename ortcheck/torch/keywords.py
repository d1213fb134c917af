"""Splits the extra keyword arguments of `export` between `torch.onnx.export` and `ortcheck.check`."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ortcheck.api import check
from ortcheck.errors import UsageError, suggest

# Keywords of `check` that an export sets itself, or has no use for.
_NOT_FOR_CHECK = {"model", "inputs", "expected", "no_fix", "session"}
# Keywords that are passed to `torch.onnx.export` unchanged.
_FOR_EXPORTER = {
    "custom_opsets",
    "custom_translation_table",
    "do_constant_folding",
    "keep_initializers_as_inputs",
    "operator_export_type",
}
# Keywords of `torch.onnx.export` that ortcheck interprets itself.
_READ_HERE = {"dynamic_shapes", "dynamo", "optimize"}
# Keywords that are accepted and ignored: every file is verified, and its size decides whether it gets external data.
_WITHOUT_EFFECT = {"verify", "external_data"}
_NO_OTHER_FILES = "the report's notes say how the export went, and no other file is written"
# Keywords of `torch.onnx.export` that must keep their default, each with that default and the reason for the message.
_FIXED = {
    "export_params": (True, "a file without its weights cannot be compared with PyTorch"),
    "export_modules_as_functions": (False, "ortcheck needs a flat graph to trace a fault to its source line"),
    "autograd_inlining": (True, "ONNX Runtime has no operator for an autograd function"),
    "report": (False, _NO_OTHER_FILES),
    "profile": (False, _NO_OTHER_FILES),
    "dump_exported_program": (False, _NO_OTHER_FILES),
    "artifacts_dir": (".", _NO_OTHER_FILES),
    "training": (torch.onnx.TrainingMode.EVAL, "only a model for inference can be compared with PyTorch"),
}


@dataclass(frozen=True)
class Keywords:
    """The extra keyword arguments (`**options`) of `export`, grouped by the code that uses them."""

    for_check: dict[str, Any]
    """The keywords that are passed to `ortcheck.check`."""
    for_exporter: dict[str, Any]
    """The keywords that are passed to `torch.onnx.export` unchanged."""
    dynamic_shapes: Any
    dynamo: bool
    """Whether the dynamo exporter is tried before the TorchScript exporter."""
    optimize: bool
    """Whether the dynamo exporter's optimizer is tried."""


def sort(options: Mapping[str, Any], named: Iterable[str]) -> Keywords:
    """Group the extra keyword arguments of `export` by the code that uses them.

    Raises `UsageError` for an unknown keyword or an unsupported value. `named` lists the regular parameters of
    `export`, which are suggested for a misspelled keyword.
    """
    of_check = set(inspect.signature(check).parameters) - _NOT_FOR_CHECK
    known = {*of_check, *_FOR_EXPORTER, *_READ_HERE, *_WITHOUT_EFFECT, *_FIXED}
    for name, value in options.items():
        if name not in known:
            raise UsageError(f"export has no keyword {name!r}; {suggest(name, sorted({*known, *named}))}")
        if name in _FIXED and value != _FIXED[name][0]:
            raise UsageError(f"{name} cannot be {value}, as {_FIXED[name][1]}; leave it out.")
    return Keywords(
        for_check={name: value for name, value in options.items() if name in of_check},
        for_exporter={name: value for name, value in options.items() if name in _FOR_EXPORTER},
        dynamic_shapes=options.get("dynamic_shapes"),
        dynamo=bool(options.get("dynamo")),
        optimize=bool(options.get("optimize", True)),
    )


def either(name: str, value: Any, alias: str, options: dict[str, Any]) -> Any:
    """Return the value of a parameter that the user may give as `name` or under its `torch.onnx.export` name `alias`.

    `value` is what was given as `name`. The alias is removed from `options`. Raises `UsageError` if both are given.
    """
    other = options.pop(alias, None)
    if value is not None and other is not None:
        raise UsageError(f"{name} and {alias} mean the same; give only one.")
    return other if value is None else value
