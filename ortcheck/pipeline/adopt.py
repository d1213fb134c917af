"""Makes a fixed model that came from elsewhere right on this runtime too."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from ortcheck.graph.load import load
from ortcheck.inputs import given
from ortcheck.optimizers.interface import Choice
from ortcheck.optimizers.levels import levels
from ortcheck.pipeline.check import Check
from ortcheck.pipeline.sampling import Sampling
from ortcheck.repair.prove import Prover
from ortcheck.results import FIXED_MODEL
from ortcheck.runtime.runner import Runtime
from ortcheck.search.hunt import Bench
from ortcheck.settings import Settings


def adopt(fixed: Path, original: Path, is_broken: bool, runtime: Runtime, settings: Settings) -> list[str] | None:
    """The edits that `fixed` needed and now has; None if it cannot be made right here."""
    with tempfile.TemporaryDirectory(dir=runtime.folder) as folder:
        result = Check(fixed, runtime, replace(settings, tool=("none",)), Path(folder)).run()
        if result.verdict != "pass":
            if not (result.fixes and result.fixes[0].model):
                return None
            for part in Path(folder).glob(f"{FIXED_MODEL}*"):
                shutil.move(part, fixed.with_name(part.name))
            return result.fixes[0].edits
    if is_broken:  # then the original is no reference here
        return []
    model = load(original, runtime.folder)
    sampling = Sampling(model, runtime, settings, given.read(model, settings.inputs, ()))
    samples = [*sampling.given.samples, *sampling.unseen(1)]
    precise = Choice().plus(settings=levels(runtime)[-1].settings(model))
    return None if Prover(Bench.of(runtime, settings), model, samples).file(fixed, precise).symptoms else []
