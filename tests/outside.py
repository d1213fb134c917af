"""Runs models and commands with none of ortcheck's code, to check its claims."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

# It forks for each model, as a model may crash and the imports take longer than most runs.
_SCRIPT = """
import json, os, sys, numpy, onnxruntime as ort

def run(model, inputs, outputs, session):
    options = ort.SessionOptions()
    name = "ORT_DISABLE_ALL" if session["level"] == "disable" else "ORT_ENABLE_" + session["level"].upper()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, name)
    for key, value in session.get("config", {}).items():
        options.add_session_config_entry(key, value)
    keywords = {"disabled_optimizers": session["disabled_optimizers"]} if session.get("disabled_optimizers") else {}
    numpy.savez(outputs, *ort.InferenceSession(model, options, **keywords).run(None, dict(numpy.load(inputs))))

for line in sys.stdin:
    if os.fork() == 0:
        os.dup2(2, 1)
        run(*json.loads(line))
        os._exit(0)
    print(os.wait()[1], flush=True)
"""


@functools.cache
def _runner(python):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([python, "-c", _SCRIPT], text=True, **pipes)


def run(python, model, inputs, **session):
    """The outputs, or None on any failure. `inputs` are arrays by name, or an .npz file."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(inputs, dict):
            np.savez(Path(folder, "in.npz"), **inputs)
            inputs = Path(folder, "in.npz")
        outputs = Path(folder, "out.npz")
        files = [str(Path(file).absolute()) for file in (model, inputs, outputs)]
        runner = _runner(python)
        print(json.dumps([*files, {"level": "all", **session}]), file=runner.stdin, flush=True)
        if int(runner.stdout.readline()):
            return None
        return list(np.load(outputs).values())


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
    return re.sub(r"(?m)^(\[\d+ s\] .*|(FAULT|BROKEN)  .* Ctrl-C writes the report now\.)\n", "", text)
