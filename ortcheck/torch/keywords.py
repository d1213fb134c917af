"""Sorts the further keywords of `export` into those of `torch.onnx.export` and those of `ortcheck.check`."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ortcheck.api import check
from ortcheck.errors import UsageError, suggest

# Keywords of `check` that an export sets itself, or has no use for.
_NOT_FOR_CHECK = {"model", "inputs", "expected", "no_fix", "session"}
_FOR_EXPORTER = {
    "custom_opsets",
    "custom_translation_table",
    "do_constant_folding",
    "keep_initializers_as_inputs",
    "operator_export_type",
}
_READ_HERE = {"dynamic_shapes", "dynamo", "optimize"}
# Every file is verified, and its weights go beside it only if they are too large for it.
_WITHOUT_EFFECT = {"verify", "external_data"}
_NO_OTHER_FILES = "the report's notes say how the export went, and no other file is written"
# The one value that each may have, and why.
_FIXED = {
    "export_params": (True, "a file without its weights cannot be compared with PyTorch"),
    "export_modules_as_functions": (False, "a fault is traced to its line in a flat graph"),
    "autograd_inlining": (True, "ONNX Runtime has no operator for an autograd function"),
    "report": (False, _NO_OTHER_FILES),
    "profile": (False, _NO_OTHER_FILES),
    "dump_exported_program": (False, _NO_OTHER_FILES),
    "artifacts_dir": (".", _NO_OTHER_FILES),
    "training": (torch.onnx.TrainingMode.EVAL, "only a model for inference can be compared with PyTorch"),
}


@dataclass(frozen=True)
class Keywords:
    """The keywords that `export` does not name, by who reads them."""

    for_check: dict[str, Any]
    for_exporter: dict[str, Any]
    """They go to `torch.onnx.export` as they are."""
    dynamic_shapes: Any
    dynamo: bool
    """Whether that exporter is tried first."""
    optimize: bool
    """Whether the dynamo exporter's optimizer is tried."""


def sort(options: Mapping[str, Any], named: Iterable[str]) -> Keywords:
    """Raises `UsageError` for a keyword that nobody reads. `named` are those of `export`, to suggest."""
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


def either(name: str, value: Any, torchs_name: str, options: dict[str, Any]) -> Any:
    """The value of a parameter that `torch.onnx.export` calls by another name. That name leaves `options`."""
    other = options.pop(torchs_name, None)
    if value is not None and other is not None:
        raise UsageError(f"{name} and {torchs_name} mean the same; give only one.")
    return other if value is None else value
