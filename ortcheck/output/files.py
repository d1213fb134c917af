"""Writes the files of one result."""

import json
from dataclasses import asdict
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np

from ortcheck.graph.save import save
from ortcheck.results import SCHEMA, Result, Session
from ortcheck.runtime.trial import Values
from ortcheck.search.hunt import Case

FIXED_MODEL = "model.fixed.onnx"
SESSION = "session.json"


def fixed_by(tool: str) -> str:
    return f"model.{tool}.fixed.onnx"


def write_session(folder: Path, session: Session, result: Result) -> None:
    stored = {
        "schema": SCHEMA,
        **asdict(session),
        "provider": result.runtime.provider,
        "runtime": result.runtime.version,
        "sha256": result.sha256,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SESSION).write_text(json.dumps(stored, indent=1) + "\n", "utf-8")


def write_reproducer(folder: Path, case: Case) -> None:
    save(case.model, folder / "model.onnx", keep_seeds=True)
    _write_npz(folder / "inputs.npz", case.values)


def discard_model(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)


def _write_npz(path: Path, values: Values) -> None:
    """`numpy.savez` would stamp the time, pickle strings, and take an input named `file` for its own argument."""
    with ZipFile(path, "w") as archive:
        for name, value in values.items():
            array = np.asarray(value)
            with archive.open(ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.save(entry, array.astype(str) if array.dtype.kind == "O" else array, allow_pickle=False)
