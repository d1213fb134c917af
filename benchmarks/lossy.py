"""Counts the false alarms and the misses of `--reference` on the files that `lossy_models.py` made.

python benchmarks/lossy.py FOLDER...

Each file is compared with its folder's `model.onnx`, on the real inputs there. Only that comparison runs, as ONNX
Runtime's optimizers have true faults on some healthy files. The ranking of layers is switched off too: it takes
minutes, and does not change the verdict.
"""

import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import ortcheck
from ortcheck.checks.reference.check import ReferenceCheck
from ortcheck.checks.reference.lossy import Layers
from ortcheck.errors import UncheckedError
from ortcheck.pipeline import running


def score(folder: Path, counts: Counter[str]) -> None:
    inputs = next(folder.glob("inputs*"))
    for path in sorted([*folder.glob("healthy_*.onnx"), *folder.glob("damaged_*.onnx")]):
        with (
            mock.patch.object(running, "CHECKS", (ReferenceCheck,)),
            mock.patch.object(Layers, "to_restore", side_effect=UncheckedError("skipped")),
        ):
            (result,) = ortcheck.check(path, reference=folder / "model.onnx", inputs=inputs, no_fix=True).results
        label = path.name.partition("_")[0]
        is_right = result.verdict == ("pass" if label == "healthy" else "fault")
        counts[label] += 1
        counts[f"{label} right"] += is_right
        figure = next(found for found in result.differences if found.against == "reference")
        print(
            f"{folder.name} | {path.stem} | {result.verdict}{'' if is_right else ' (WRONG)'} | loss {figure.loss} of "
            f"{figure.limit} | relative L2 {figure.relative_l2} | top-1 {figure.top_class_agreement}",
            flush=True,
        )


if __name__ == "__main__":
    counts = Counter[str]()
    for folder in map(Path, sys.argv[1:]):
        score(folder, counts)
    print(f"false alarms: {counts['healthy'] - counts['healthy right']} of {counts['healthy']}")
    print(f"found: {counts['damaged right']} of {counts['damaged']}")
