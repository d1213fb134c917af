"""Show a model in Netron, with the faulty nodes renamed so that a search finds them."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError
from ortcheck.graph import walk
from ortcheck.graph.diff import Diff
from ortcheck.graph.load import load, sha256
from ortcheck.graph.model import Model
from ortcheck.graph.save import save
from ortcheck.report import netron_server, record
from ortcheck.report.record import PAGE, REPORT
from ortcheck.results import FINDINGS, OPTIMIZED_MODEL, PRIVATE, REDUCED_MODEL

FAULTY = "ortcheck_faulty"


@dataclass(frozen=True)
class View:
    """A model that Netron is serving."""

    model: Path
    url: str
    marked: int
    """The number of nodes with `ortcheck` in their name: the faulty nodes and the fences."""


@contextlib.contextmanager
def serving(path: Path) -> Iterator[View]:
    """Serve a model, a finding or a results folder on the loopback address, for the length of the block."""
    path = _model_in(path)
    with tempfile.TemporaryDirectory(prefix="ortcheck-") as scratch:
        model = load(path, Path(scratch))
        faulty = _faulty(path, model)
        proto = walk.copy(model.proto)
        for node in walk.all_nodes(proto):
            if walk.label(node) in faulty:
                node.name = f"{FAULTY}/{walk.label(node).lstrip('/')}"
        copy = Path(scratch, "served", REDUCED_MODEL)
        save(model.derive(proto), copy)
        with netron_server.serving(copy) as url:
            yield View(path, url, sum(str(node.name).startswith("ortcheck_") for node in walk.all_nodes(proto)))


def _model_in(path: Path) -> Path:
    """Resolve a path to the model to show.

    A reproducer folder gives its reduced model. A results folder gives the first finding's model, or else the fixed
    one.
    """
    folder = path.parent if path.name in (REPORT, PAGE) else path
    if not folder.is_dir():
        return path
    names = [REDUCED_MODEL, *sorted(f"{kind}/1/{REDUCED_MODEL}" for kind in (FINDINGS, PRIVATE))]
    if report := record.read(folder):
        with contextlib.suppress(KeyError, TypeError):  # a report that was edited
            results = report.content["results"]
            reproducers = [finding["reproducer"] for result in results for finding in result["findings"]]
            names = [f"{name}/{REDUCED_MODEL}" for name in reproducers if name]
            names += [fix["model"] for result in results for fix in result["fixes"] if fix["model"]]
    candidates = [folder / name for name in names]
    for candidate in (*candidates, *folder.glob("model*.fixed.onnx")):
        if candidate.is_file():
            return candidate
    raise UsageError(f"{folder} holds no finding and no fixed model; name an .onnx file.")


def _faulty(path: Path, model: Model) -> set[str]:
    """Return the names of the nodes to mark.

    In a reproducer's optimized.onnx, those are the nodes that the optimizer changed. Otherwise the report names them.
    """
    if path.name == OPTIMIZED_MODEL and (reduced := path.with_name(REDUCED_MODEL)).is_file():
        before, after = (load(file, model.folder, is_new=False) for file in (reduced, path))  # these have no tags
        diff = Diff(before, after)
        return {walk.label(node) for node in walk.all_nodes(after.proto) if not diff.is_unchanged(node)}
    with contextlib.suppress(KeyError, TypeError):  # a report that was edited
        return {name for finding in _findings(path.resolve()) for name in finding["nodes"]}
    return set()


def _findings(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the findings of nearby reports for which this file is the reproducer, a fix or the checked model."""
    digest = sha256(path)
    for folder in (*path.parents[:5], path.with_suffix(".ortcheck"), Path(f"{path.stem}.ortcheck")):
        report = record.read(folder)
        if report is None:
            continue
        for result in report.content["results"]:
            is_fix = any(fix["model"] and folder / fix["model"] == path for fix in result["fixes"])
            for finding in result["findings"]:
                is_reproducer = finding["reproducer"] and folder / finding["reproducer"] == path.parent
                if is_fix or is_reproducer or result["sha256"] == digest:
                    yield finding
