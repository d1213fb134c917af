"""ortcheck's mixed-precision model, beside that of onnxconverter-common's `auto_convert_mixed_precision`.

pip install onnxconverter-common && python benchmarks/mixed_precision.py FOLDER...

Each folder holds a float32 model.onnx and inputs.npz, which both tools are given. The other tool needs a tolerance, and
gets the limit that ortcheck applies to its own fix. Each result is then run with every float16 tensor rounded.
"""

import contextlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision
from onnxruntime.transformers.float16 import convert_float_to_float16

import ortcheck
from ortcheck.batch import jobs
from ortcheck.compare.metrics.difference import worst_output
from ortcheck.compare.metrics.loss import HALF_LIMIT
from ortcheck.config.settings import Settings
from ortcheck.graph.load import load
from ortcheck.runtime.trial import Sample
from ortcheck.variants.rounded import Rounded


def by_the_converter(folder: Path, scratch: Path) -> Path:
    converted = convert_float_to_float16(onnx.load(folder / "model.onnx"), keep_io_types=True)
    onnx.save(converted, scratch / "converted.onnx")
    return scratch / "converted.onnx"


def by_the_peer(folder: Path, scratch: Path) -> Path:
    def is_close(wanted: list[np.ndarray], results: list[np.ndarray]) -> bool:
        pairs = zip(wanted, results, strict=True)
        return all(np.abs(got - want).max() <= HALF_LIMIT * np.abs(want).max() for want, got in pairs)

    model, inputs = onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))
    with contextlib.redirect_stdout(io.StringIO()):
        mixed = auto_convert_mixed_precision(model, inputs, validate_fn=is_close, keep_io_types=True)
    onnx.save(mixed, scratch / "mixed.onnx")
    return scratch / "mixed.onnx"


def by_ortcheck(folder: Path, scratch: Path) -> Path:
    """After a pass, the plain conversion is what a user would ship."""
    ortcheck.check(folder / "model.onnx", inputs=folder / "inputs.npz", tool="float16", out=scratch / "results")
    fixed = scratch / "results" / "model.float16.fixed.onnx"
    return fixed if fixed.exists() else scratch / "converted.onnx"


def error_when_rounded(folder: Path, path: Path) -> float:
    """Return the max error relative to the largest value. Infinite for NaN, and for a file that does not run."""
    sample = Sample("", dict(np.load(folder / "inputs.npz")))
    with jobs.opened(jobs.Target(), Settings()) as runtime:
        want = runtime.run(folder / "model.onnx", [sample]).outputs(sample)
        got = Rounded(runtime, load(path, runtime.folder).in_order()).run([sample]).outputs(sample)
    return worst_output(want, got)[1].size if got else np.inf


def measure(folder: Path) -> list[str]:
    cells = []
    with tempfile.TemporaryDirectory() as scratch:
        for convert in (by_the_converter, by_the_peer, by_ortcheck):
            start = time.perf_counter()
            try:
                path = convert(folder, Path(scratch))
            except Exception as error:  # a result too
                cells.append(f"raises {type(error).__name__}")
                continue
            seconds = time.perf_counter() - start
            cells.append(f"{error_when_rounded(folder, path):.2g} in {seconds:.0f} s")
    return cells


if __name__ == "__main__":
    print("Model | Converted whole | auto_convert_mixed_precision | ortcheck")
    for folder in map(Path, sys.argv[1:]):
        print(folder.name, *measure(folder), sep=" | ", flush=True)
