"""Holds an exported file to PyTorch's answers, and applies the fixes that the check proves."""

import re
import tempfile
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from ortcheck.api import Report, check_paths
from ortcheck.errors import UsageError
from ortcheck.graph.load import load
from ortcheck.graph.save import save
from ortcheck.results import Result
from ortcheck.torch.reference import Sample

ON_FINISHED_FILE = ("out", "junit", "markdown", "tool", "model_type")
"""Keywords of `check` that have no bearing on which export to keep."""
_MOST_FIXES = 4  # one fix may uncover the next fault, and each runtime may need its own


@dataclass
class Verifier:
    samples: list[Sample]
    folder: Path
    options: dict[str, Any]
    """Keywords of `check`."""

    def settle(self, path: Path) -> tuple[Report, list[str]]:
        """Fix the file in place until it passes or no fix is left. The report is of the file as it then is."""
        notes: list[str] = []
        for fixes_left in reversed(range(_MOST_FIXES + 1)):
            with tempfile.TemporaryDirectory(dir=self.folder) as out:
                report = self.check(
                    path, **dict.fromkeys(ON_FINISHED_FILE) | {"out": out, "tool": "none", "no_fix": False}
                )
                fixes = [(result, fix) for result in report.results for fix in result.fixes if fix.model]
                if not (report.exit_status and fixes and fixes_left):
                    break
                result, fix = fixes[0]
                save(load(Path(out) / str(fix.model), Path(out)), path)
            edits = "; ".join(edit.rstrip(".") for edit in fix.edits)
            notes.append(f"Applied a proved fix for onnxruntime {result.runtime.version}: {edits}.")
        return _without_files(report), notes

    def check(self, path: Path, **overrides: Any) -> Report:
        # An exporter drops the inputs that the module does not use.
        used = {value.name for value in onnx.load(path, load_external_data=False).graph.input}
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            inputs, expected, names = [], [], {}
            for k, sample in enumerate(self.samples):
                stem = re.sub(r"[^\w=]+", "_", f"{k:03} {sample.name}")[:100]
                inputs.append(_write(Path(folder) / f"{stem}.npz", sample.inputs, used))
                expected.append(_write(Path(folder) / f"{stem}.expected.npz", sample.outputs, sample.outputs))
                names[inputs[-1].name] = sample.name
            keywords = {"inputs": inputs, "expected": expected, **self.options, **overrides}
            report = check_paths([path], keywords, exact_shapes=True)
        if report.errors:  # such as one of several interpreters that does not start
            raise UsageError(report.errors[0].message)
        return renamed(report, names | {"--expected": "PyTorch"})  # type: ignore[no-any-return]


def why_not(report: Report) -> str:
    """What is wrong with a file that did not pass."""
    result = next(result for result in report.results if result.verdict != "pass")
    start = f"the verdict is {result.verdict} on onnxruntime {result.runtime.version}"
    finding = next((finding for finding in result.findings if finding.severity == "error"), None)
    if finding is None:
        return f"{start}: {result.reason}".rstrip(".")
    sample = f" with {finding.sample}" if finding.sample else ""
    nodes = f" at {', '.join(finding.nodes[:3])}" if finding.nodes else ""
    why = ". ".join(text.rstrip(".") for text in (finding.message, finding.source, finding.explanation) if text)
    return f"{start}{sample}{nodes}: {why}"


def renamed(value: Any, names: dict[str, str]) -> Any:
    """A report, or any part of one, with its temporary paths replaced by words that outlast them."""
    if isinstance(value, str):
        for old, new in names.items():
            value = value.replace(old, new)
        return value
    if isinstance(value, list):
        return [renamed(item, names) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: renamed(getattr(value, f.name), names) for f in fields(value) if f.init})
    return value


def _without_files(report: Report) -> Report:
    def bare(result: Result) -> Result:
        return replace(result, findings=[replace(finding, reproducer=None) for finding in result.findings], fixes=[])

    return replace(report, results=[bare(result) for result in report.results], files=[], digests={}, seal=None)


def _write(path: Path, tensors: dict[str, Tensor], names: Collection[str]) -> Path:
    # Not numpy.savez, which takes an array named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name in (name for name in tensors if name in names):
            try:
                array = tensors[name].numpy(force=True)
            except TypeError:
                raise UsageError(f"{name!r} is {tensors[name].dtype}, which numpy cannot hold; use float32.") from None
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    return path
