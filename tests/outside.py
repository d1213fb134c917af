"""Runs models and commands with none of ortcheck's code, to check its claims."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

_SCRIPT = """
import json, sys, numpy, onnxruntime as ort
model, inputs, outputs, session = sys.argv[1:4] + [json.loads(sys.argv[4])]
options = ort.SessionOptions()
name = "ORT_DISABLE_ALL" if session["level"] == "disable" else "ORT_ENABLE_" + session["level"].upper()
options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, name)
for key, value in session.get("config", {}).items():
    options.add_session_config_entry(key, value)
keywords = {"disabled_optimizers": session["disabled_optimizers"]} if session.get("disabled_optimizers") else {}
numpy.savez(outputs, *ort.InferenceSession(model, options, **keywords).run(None, dict(numpy.load(inputs))))
"""


def run(python, model, inputs, **session):
    """The outputs, or None on any failure. `inputs` are arrays by name, or an .npz file."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(inputs, dict):
            np.savez(Path(folder, "in.npz"), **inputs)
            inputs = Path(folder, "in.npz")
        words = [python, "-c", _SCRIPT, model, inputs, Path(folder, "out.npz"), json.dumps({"level": "all", **session})]
        if subprocess.run(words, capture_output=True, check=False).returncode:
            return None
        return list(np.load(Path(folder, "out.npz")).values())


def agree(want, got):
    assert want is not None, "the reference does not run"
    return got is not None and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)
        for a, b in zip(want, got, strict=True)
    )


def command(*words, **keywords):
    words = [sys.executable, "-m", "ortcheck", *map(os.fspath, words)]
    done = subprocess.run(words, capture_output=True, text=True, check=False, **keywords)
    done.stderr = without_progress(done.stderr)
    return done


def without_progress(text):
    """A busy machine brings such lines into any run."""
    return re.sub(r"(?m)^\[\d+ s\] .*\n", "", text)
