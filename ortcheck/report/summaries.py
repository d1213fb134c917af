"""Write the `--junit` and `--markdown` files, without overwriting any other file of the run."""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from ortcheck.errors import UsageError
from ortcheck.report import record, writing
from ortcheck.report.render import junit, markdown
from ortcheck.results import Report

_RENDERERS = {"--junit": junit.render, "--markdown": markdown.render}
_RESULT_NAME = re.compile(
    r"report\.(json|html)|tuning\.json|session(\.new)*\.json|model\.(float16|(.+\.)?fixed)\.onnx(\.data)?|findings|private",
    re.IGNORECASE,
)


def require_room(
    summaries: Mapping[str, Path], results: Path, subfolders: Collection[str], named: Collection[Path]
) -> None:
    """Raise `UsageError` if a summary file cannot be written, or would overwrite an input or a result.

    `summaries` maps each option to its path. `subfolders` are the subfolders that the results folder may get, and
    `named` the files that the run reads.
    """
    earlier: list[Path] = []
    for option, path in summaries.items():
        with writing.explained(path):
            if path.is_dir() or writing.is_read(path, named):
                raise UsageError(f"{option}: {path} is a folder or one of the inputs; name another file to write.")
            if _is_stream(path) or _is_standard_output(path):
                continue
            file = writing.real(path)
            if _is_coming_result(file, writing.real(results), subfolders) or _is_earlier_result(file):
                raise UsageError(f"{option}: {path} is needed for the results; name another file to write.")
            if any(file.is_relative_to(other) or other.is_relative_to(file) for other in earlier):
                raise UsageError(f"--junit and --markdown both need {path}; name a file for each.")
            writing.require_writable(file.parent)
            earlier.append(file)


def write(report: Report, option: str, path: Path) -> None:
    """Write the JUnit or Markdown summary that `option` names. A regular file is replaced atomically."""
    text = _RENDERERS[option](report)
    with writing.explained(path):
        if _is_stream(path):
            with contextlib.suppress(BrokenPipeError):
                path.write_text(text, "utf-8")
        elif _is_standard_output(path):
            sys.stdout.write(text)
        else:
            file = writing.real(path)
            with writing.partial_in(file.parent) as partial:
                (partial / writing.SUMMARY).write_text(text, "utf-8")
                (partial / writing.SUMMARY).replace(file)


def _is_stream(path: Path) -> bool:
    """Return True if the path exists but is no regular file, such as a pipe or a terminal."""
    return path.exists() and not path.is_file()


def _is_standard_output(path: Path) -> bool:
    """Return True if the path is a link to standard output, such as /dev/stdout redirected to a file."""
    return path.is_symlink() and path.exists() and os.path.samestat(path.stat(), os.fstat(1))


def _is_coming_result(file: Path, results: Path, subfolders: Collection[str]) -> bool:
    """Return True if this run may need the path for a file or folder of its results."""
    folders = [results, *(results / name for name in subfolders)]
    if any(folder.is_relative_to(file) for folder in folders):
        return True
    for folder in folders:
        for ancestor in (folder, *folder.parents):
            if ancestor.is_relative_to(results) and file.is_relative_to(ancestor):
                first_name = file.relative_to(ancestor).parts[0]
                if _RESULT_NAME.fullmatch(first_name):
                    return True
    return False


def _is_earlier_result(file: Path) -> bool:
    return file.exists() and any(file in record.listed_files(folder) for folder in file.parents)
