"""Whole-process wall times, side by side with Polygraphy's and with a bare script's.

python benchmarks/speed.py POLYGRAPHY_PYTHON healthy FOLDER...   six samples against every level
python benchmarks/speed.py POLYGRAPHY_PYTHON detect FOLDER...    our whole job against its detection alone
python benchmarks/speed.py POLYGRAPHY_PYTHON reduce FOLDER...    our whole job against its reduction alone
python benchmarks/speed.py - default FOLDER...                   ortcheck with no option, against --tool none
python benchmarks/speed.py - serving FOLDER...                   the same, against no checks of serving and memory
python benchmarks/speed.py - targets FOLDER...                   the same, against each --target
python benchmarks/speed.py - pair "ARGUMENTS" "ARGUMENTS"        any two ortcheck commands, with absolute paths

Each folder holds model.onnx and inputs.npz. Polygraphy's environment must not have PyTorch, which slows its start.
The variable ROUNDS sets how often each command is timed.
"""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

POLYGRAPHY = [sys.argv[1], "-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]
LEVEL = ["--onnxrt", "--graph-optimization-level"]
BARE = """
import sys, numpy, onnxruntime as ort
for level in ("DISABLE_ALL", "ENABLE_BASIC", "ENABLE_EXTENDED", "ENABLE_LAYOUT", "ENABLE_ALL"):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, "ORT_" + level)
    session = ort.InferenceSession(sys.argv[1], options)
    for path in sys.argv[2:]:
        session.run(None, dict(numpy.load(path)))
"""
WITHOUT_SERVING = """
from ortcheck.checks.memory.check import MemoryCheck
from ortcheck.checks.serving.check import ServingCheck
from ortcheck.cli import main
from ortcheck.pipeline import running

running.CHECKS = [kind for kind in running.CHECKS if kind not in LEFT_OUT]
main()
"""


def run(*words: object, may_exit: tuple[int, ...] = (0,)) -> None:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if done.returncode not in may_exit:
        sys.exit(f"exit {done.returncode}: {done.stdout[-1000:]}{done.stderr[-1000:]}")


def ortcheck(model: Path, samples: list[Path], status: int, *options: str) -> None:
    inputs = [word for path in samples for word in ("--inputs", path)]
    run(sys.executable, "-m", "ortcheck", model, *inputs, *options, may_exit=(status,))


def record(model: Path, samples: list[Path], *more: str) -> None:
    """Polygraphy's unoptimized run. It reads no .npz, so it needs a script."""
    loader = f"import numpy\ndef load_data():\n    return [dict(numpy.load(p)) for p in {list(map(str, samples))}]\n"
    Path("loader.py").write_text(loader)
    saves = ["--save-inputs", "in.json", "--save-outputs", "out.json"]
    run(*POLYGRAPHY, "run", model, *LEVEL, "ORT_DISABLE_ALL", "--data-loader-script", "loader.py", *saves, *more)


def compare(model: Path, samples: list[Path], levels: list[str]) -> None:
    record(model, samples)
    for level in levels:
        loads = ["--load-inputs", "in.json", "--load-outputs", "out.json"]
        run(*POLYGRAPHY, "run", model, *LEVEL, f"ORT_ENABLE_{level}", *loads, may_exit=(0, 1))


def reduce(model: Path, samples: list[Path]) -> None:
    """Bisection and then a linear pass, with real inner values and a fresh reference for each piece."""
    compare(model, samples, ["ALL"])
    record(model, samples, "--onnx-outputs", "mark", "all")
    run(*POLYGRAPHY, "data", "merge", "in.json", "out.json", "-o", "cuts.json")
    piece = [*POLYGRAPHY, "run", "polygraphy_debug.onnx", *LEVEL]
    reference = piece + "ORT_DISABLE_ALL --load-inputs cuts.json --save-inputs a.json --save-outputs b.json".split()
    optimized = piece + "ORT_ENABLE_ALL --load-inputs a.json --load-outputs b.json --atol 1e-3 --rtol 1e-3".split()
    Path("check.py").write_text(f"from subprocess import call\nexit(2 if call({reference}) else call({optimized}))\n")
    for mode in ("bisect", "linear"):
        options = f"-o {mode}.onnx --mode {mode} --load-inputs cuts.json --fail-code 1".split()
        run(*POLYGRAPHY, "debug", "reduce", model, *options, "--check", sys.argv[1], "check.py")
        model = Path(f"{mode}.onnx")


def six_samples(inputs: Path) -> list[Path]:
    for number in range(6):
        np.savez(f"sample{number}.npz", **{name: np.roll(value, number, -1) for name, value in np.load(inputs).items()})
    return [Path(f"sample{number}.npz") for number in range(6)]


def contest(work: str, model: Path, inputs: Path) -> dict[str, Callable[[], None]]:
    if work == "default":
        plain = (sys.executable, "-m", "ortcheck", model)
        return {"ortcheck": lambda: run(*plain), "--tool none": lambda: run(*plain, "--tool", "none")}
    if work == "serving":  # both start in the same way, so that only the two checks differ
        full, reduced = (WITHOUT_SERVING.replace("LEFT_OUT", kinds) for kinds in ("()", "(ServingCheck, MemoryCheck)"))
        return {
            "ortcheck": lambda: run(sys.executable, "-c", full, model),
            "without them": lambda: run(sys.executable, "-c", reduced, model),
        }
    if work == "targets":
        command = (sys.executable, "-m", "ortcheck", model)
        targets = {name: partial(run, *command, "--target", name) for name in ("web", "arm64", "x86-avx2")}
        return {"ortcheck": partial(run, *command), **targets}
    if work == "healthy":
        samples = six_samples(inputs)
        return {
            "ortcheck": lambda: ortcheck(model, samples, 0, "--tool", "none"),
            "with no option": lambda: ortcheck(model, samples, 0),
            "Polygraphy": lambda: compare(model, samples, ["BASIC", "EXTENDED", "ALL"]),
            "bare script": lambda: run(sys.executable, "-c", BARE, model, *samples),
        }
    theirs = {"detect": lambda: compare(model, [inputs], ["ALL"]), "reduce": lambda: reduce(model, [inputs])}[work]
    return {
        "ortcheck": lambda: ortcheck(model, [inputs], 1, "--tool", "none"),
        "with no option": lambda: ortcheck(model, [inputs], 1),
        "Polygraphy": theirs,
    }


def race(title: str, entrants: dict[str, Callable[[], None]], rounds: int) -> None:
    """Run the entrants in turns, and print each one's median time and the ratio of the first one's to it."""
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, entrant in entrants.items():
            for results in Path().glob("*.ortcheck"):
                shutil.rmtree(results)
            start = time.perf_counter()
            entrant()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    first = next(iter(medians.values()))
    print(
        title, *(f"| {name} {seconds:.1f} s ({first / seconds:.2f})" for name, seconds in medians.items()), flush=True
    )


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    work, names = sys.argv[2], sys.argv[3:]
    rounds = int(os.environ.get("ROUNDS", "1" if work == "reduce" else "5"))
    folders = [Path(name).absolute() for name in names]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if work == "pair":
            command = partial(partial, run, sys.executable, "-m", "ortcheck", may_exit=(0, 1))
            race("", {words: command(*shlex.split(words)) for words in names}, rounds)
        else:
            for folder in folders:
                race(folder.name, contest(work, folder / "model.onnx", folder / "inputs.npz"), rounds)
