"""Makes a fixed model that came from elsewhere right on this runtime too."""

from pathlib import Path

from ortcheck.config.settings import Settings
from ortcheck.graph.load import load
from ortcheck.inputs import given
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.hunt import Bench
from ortcheck.pipeline.check import Check
from ortcheck.repair.prove import Prover
from ortcheck.runtime.runner import Runtime
from ortcheck.variants.interface import Choice
from ortcheck.variants.levels import levels


def adopt(fixed: Path, original: Path, is_broken: bool, runtime: Runtime, settings: Settings) -> list[str] | None:
    """The edits that `fixed` needed and now has; None if it cannot be made right here."""
    fix = Check(fixed, runtime, settings, fixed.parent).mend_in_place()
    if fix is None or fix.edits or is_broken:  # a broken original is no reference
        return fix.edits if fix else None
    model = load(original, runtime.folder)
    sampling = Sampling(model, runtime, settings, given.read(model, settings.inputs, ()))
    samples = [*sampling.given.samples, *sampling.unseen(1)]
    precise = Choice().plus(settings=levels(runtime)[-1].settings(model))
    return [] if Prover(Bench.of(runtime, settings), model, samples).file(fixed, precise).holds else None
