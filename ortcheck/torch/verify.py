"""Checks an exported file against the PyTorch outputs, and applies the verified fixes that the check finds."""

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
from ortcheck.config.settings import ExportSettings
from ortcheck.errors import UsageError
from ortcheck.graph.load import load
from ortcheck.graph.save import save
from ortcheck.results import Finding, Fix, Result, Severity, Verdict
from ortcheck.torch.samples import TorchSample

logger = logging.getLogger(__name__)

ON_FINISHED_FILE = ("out", "junit", "markdown", "tool", "model_type")
"""The keywords of `check` that apply only to the final file, and do not affect which export is chosen."""
_MAX_FIXES = 4  # one fix may uncover the next fault, and each runtime may need its own
_MAX_FILE_STEM_LENGTH = 100  # a sample's name lists every dynamic axis, and could exceed the limit for file names
_MAX_NODES_IN_MESSAGE = 3  # keeps the line for each failed attempt short


@dataclass
class Verifier:
    """A checker that runs `ortcheck.check` on exported files, with the PyTorch outputs as the expected outputs."""

    samples: list[TorchSample]
    folder: Path
    """The folder for temporary files."""
    options: dict[str, Any]
    """The keyword arguments for `ortcheck.check`."""
    maybe_frozen: frozenset[str]
    """The outputs that prevent a pass if the file does not compute them from its inputs."""

    def check_and_fix(self, path: Path) -> tuple[Report, list[str]]:
        """Check the model at `path`, and overwrite it with each verified fix until it passes or no fix is left.

        Returns the report of the last check, and one note for each fix that was applied, up to `_MAX_FIXES`.
        """
        notes: list[str] = []
        while True:
            with tempfile.TemporaryDirectory(dir=self.folder) as out:
                report = self.check(path, **_while_searching(out))
                found = _first_fixed_model(report)
                if not report.exit_status or found is None or len(notes) == _MAX_FIXES:
                    return _without_files(report), notes
                result, fix = found
                fixed_model = load(Path(out) / str(fix.model), Path(out))
                save(fixed_model, path)
            edits = "; ".join(edit.rstrip(".") for edit in fix.edits)
            logger.info("applied a fix for onnxruntime %s: %s", result.runtime.version, edits)
            notes.append(f"Applied a verified fix for onnxruntime {result.runtime.version}: {edits}.")

    def accepts(self, path: Path, report: Report) -> bool:
        """Return True if the model at `path` passed, or is `unchecked` only because the samples exercise too little.

        In the second case it matches PyTorch on every sample, and no other exporter could do better.
        """
        verdicts = {result.verdict for result in report.results}
        if verdicts - {Verdict.PASS} != {Verdict.UNCHECKED}:
            return not report.exit_status
        with tempfile.TemporaryDirectory(dir=self.folder) as out:
            return not self.check(path, needs_evidence=False, **_while_searching(out)).exit_status

    def check(self, path: Path, *, needs_evidence: bool = True, **overrides: Any) -> Report:
        """Check the model at `path` once on every sample, and return the report.

        `overrides` are keywords of `ortcheck.check` that take precedence over `self.options`.
        """
        # An exporter drops the inputs that the module does not use.
        used_inputs = {value.name for value in onnx.load(path, load_external_data=False).graph.input}
        input_files = []
        expected_files = []
        display_names = {}
        margins = {}
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            for number, sample in enumerate(self.samples):
                stem = re.sub(r"[^\w=]+", "_", f"{number:03} {sample.name}")[:_MAX_FILE_STEM_LENGTH]
                inputs = {name: tensor for name, tensor in sample.inputs.items() if name in used_inputs}
                input_file = _write_npz(Path(folder) / f"{stem}.npz", inputs)
                input_files.append(input_file)
                expected_files.append(_write_npz(Path(folder) / f"{stem}.expected.npz", sample.outputs))
                display_names[input_file.name] = sample.name
                margins[input_file.name] = sample.margins
            keywords = {"inputs": input_files, "expected": expected_files, **self.options, **overrides}
            report = check_paths([path], keywords, export=ExportSettings(margins, needs_evidence, self.maybe_frozen))
        if report.errors:  # such as one of several interpreters that does not start
            raise UsageError(report.errors[0].message)
        # Messages name options that a caller of `export` never gave.
        display_names |= {"--expected": "PyTorch", "--inputs": "args"}
        return renamed(report, display_names)  # type: ignore[no-any-return]


def _while_searching(out: str) -> dict[str, Any]:
    """Return the keywords for checking a file that may still be replaced. The results go to the folder `out`."""
    return dict.fromkeys(ON_FINISHED_FILE) | {"out": out, "tool": "none", "no_fix": False}


def first_error(report: Report) -> tuple[Result, Finding | None]:
    """Return the first result in `report` that did not pass, and that result's first error finding.

    The finding is None if the result has no error, as when its verdict is `unchecked`.
    """
    result = next(result for result in report.results if result.verdict != Verdict.PASS)
    errors = (finding for finding in result.findings if finding.severity == Severity.ERROR)
    return result, next(errors, None)


def why_not(report: Report) -> str:
    """Return a one-line summary of why the exported file did not pass the check in `report`."""
    result, finding = first_error(report)
    summary = f"the verdict is {result.verdict} on onnxruntime {result.runtime.version}"
    if finding is None:
        return f"{summary}: {result.reason}".rstrip(".")

    if finding.sample:
        summary += f" with {finding.sample}"
    if finding.nodes:
        summary += f" at {', '.join(finding.nodes[:_MAX_NODES_IN_MESSAGE])}"
    # Only the first sentence of an explanation states the cause. The rest is advice for users who have only the ONNX
    # file, such as to use `ortcheck.torch.export`.
    cause = (finding.explanation or "").partition(". ")[0]
    sentences = [text.rstrip(".") for text in (finding.message, finding.source, cause) if text]
    return f"{summary}: {'. '.join(sentences)}"


def renamed(value: Any, names: dict[str, str]) -> Any:
    """Return a copy of a report, or of any part of a report, with each key of `names` replaced in every string.

    Callers use this to replace the names of temporary files with names that mean something to the user.
    """
    if isinstance(value, Enum):  # enums such as `Verdict` are strings too, and `str.replace` would lose their type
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
    """Return the first fix in `report` that has a model file, as (result, fix), or None if no fix has a model file."""
    for result in report.results:
        for fix in result.fixes:
            if fix.model:
                return result, fix
    return None


def _without_files(report: Report) -> Report:
    """Return `report` without its fixes and file paths, which point into a temporary results folder."""
    results = [replace(result.without_files(), fixes=[]) for result in report.results]
    return replace(report, results=results, files=[], digests={}, seal=None)


def _write_npz(path: Path, tensors: dict[str, Tensor]) -> Path:
    """Write `tensors` to an `.npz` file at `path`, and return the path."""
    # `numpy.savez` cannot save an array named "file", because that is the name of its own first parameter.
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors.items():
            try:
                array = tensor.numpy(force=True)
            except TypeError:
                raise UsageError(f"{name!r} is {tensor.dtype}, which numpy does not support; use float32.") from None
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    return path
