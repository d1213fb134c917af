"""Holds an exported file to PyTorch's answers, and applies the fixes that the check proves."""

import logging
import re
import tempfile
import zipfile
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from ortcheck.api import Report, check_paths
from ortcheck.config.settings import ExportTerms
from ortcheck.errors import UsageError
from ortcheck.graph.load import load
from ortcheck.graph.save import save
from ortcheck.results import Finding, Fix, Result, Severity, Verdict
from ortcheck.torch.reference import TorchSample

logger = logging.getLogger(__name__)

ON_FINISHED_FILE = ("out", "junit", "markdown", "tool", "model_type")
"""Keywords of `check` that have no bearing on which export to keep."""
_MAX_FIXES = 4  # one fix may uncover the next fault, and each runtime may need its own
_LONGEST_FILE_STEM = 100
_NODES_NAMED = 3


@dataclass
class Verifier:
    """Checks exported files with `ortcheck.check`, with PyTorch's outputs as the expected ones."""

    samples: list[TorchSample]
    folder: Path
    """For temporary files."""
    options: dict[str, Any]
    """Keywords of `check`."""

    def check_and_fix(self, path: Path) -> tuple[Report, list[str]]:
        """Fix the file in place until it passes or no fix is left.

        Returns the report of the file as it then is, and a note on each fix.
        """
        notes: list[str] = []
        while True:
            with tempfile.TemporaryDirectory(dir=self.folder) as out:
                overrides: dict[str, Any] = dict.fromkeys(ON_FINISHED_FILE)
                overrides.update(out=out, tool="none", no_fix=False)
                report = self.check(path, **overrides)
                found = _first_fixed_model(report)
                if not report.exit_status or found is None or len(notes) == _MAX_FIXES:
                    return _without_files(report), notes
                result, fix = found
                fixed_model = load(Path(out) / str(fix.model), Path(out))
                save(fixed_model, path)
            edits = "; ".join(edit.rstrip(".") for edit in fix.edits)
            logger.info("applied a fix for onnxruntime %s: %s", result.runtime.version, edits)
            notes.append(f"Applied a proved fix for onnxruntime {result.runtime.version}: {edits}.")

    def check(self, path: Path, **overrides: Any) -> Report:
        """Check the file once, on every sample. `overrides` take the place of those in `options`."""
        # An exporter drops the inputs that the module does not use.
        used_inputs = {value.name for value in onnx.load(path, load_external_data=False).graph.input}
        input_files = []
        expected_files = []
        better_names = {}
        margins = {}
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            for number, sample in enumerate(self.samples):
                stem = re.sub(r"[^\w=]+", "_", f"{number:03} {sample.name}")[:_LONGEST_FILE_STEM]
                inputs = {name: tensor for name, tensor in sample.inputs.items() if name in used_inputs}
                input_file = _write_npz(Path(folder) / f"{stem}.npz", inputs)
                input_files.append(input_file)
                expected_files.append(_write_npz(Path(folder) / f"{stem}.expected.npz", sample.outputs))
                better_names[input_file.name] = sample.name
                margins[input_file.name] = sample.margins
            keywords = {"inputs": input_files, "expected": expected_files, **self.options, **overrides}
            report = check_paths([path], keywords, export=ExportTerms(margins))
        if report.errors:  # such as one of several interpreters that does not start
            raise UsageError(report.errors[0].message)
        better_names["--expected"] = "PyTorch"
        return renamed(report, better_names)  # type: ignore[no-any-return]


def first_error(report: Report) -> tuple[Result, Finding | None]:
    """The first result that is no pass, and its first error. One that is only unchecked has none."""
    result = next(result for result in report.results if result.verdict != Verdict.PASS)
    errors = (finding for finding in result.findings if finding.severity == Severity.ERROR)
    return result, next(errors, None)


def why_not(report: Report) -> str:
    """What is wrong with a file that did not pass, on one line."""
    result, finding = first_error(report)
    summary = f"the verdict is {result.verdict} on onnxruntime {result.runtime.version}"
    if finding is None:
        return f"{summary}: {result.reason}".rstrip(".")

    if finding.sample:
        summary += f" with {finding.sample}"
    if finding.nodes:
        summary += f" at {', '.join(finding.nodes[:_NODES_NAMED])}"
    # An explanation starts with the cause. What follows is for those who have only the file, such as to come here.
    cause = (finding.explanation or "").partition(". ")[0]
    sentences = [text.rstrip(".") for text in (finding.message, finding.source, cause) if text]
    return f"{summary}: {'. '.join(sentences)}"


def renamed(value: Any, names: dict[str, str]) -> Any:
    """A report, or any part of one, with its temporary paths replaced by words that outlast them."""
    if isinstance(value, Enum):  # verdicts and the like are strings too, and `replace` would make plain ones of them
        return value
    if isinstance(value, str):
        for old, new in names.items():
            value = value.replace(old, new)
        return value
    if isinstance(value, list):
        return [renamed(item, names) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        changes = {field.name: renamed(getattr(value, field.name), names) for field in fields(value) if field.init}
        return replace(value, **changes)
    return value


def _first_fixed_model(report: Report) -> tuple[Result, Fix] | None:
    """The first fix that is a model, and not only session options."""
    for result in report.results:
        for fix in result.fixes:
            if fix.model:
                return result, fix
    return None


def _without_files(report: Report) -> Report:
    """For a report whose results folder was temporary."""
    results = [replace(result.without_files(), fixes=[]) for result in report.results]
    return replace(report, results=results, files=[], digests={}, seal=None)


def _write_npz(path: Path, tensors: dict[str, Tensor]) -> Path:
    # Not numpy.savez, which takes an array named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors.items():
            try:
                array = tensor.numpy(force=True)
            except TypeError:
                raise UsageError(f"{name!r} is {tensor.dtype}, which numpy cannot hold; use float32.") from None
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    return path
