"""What every step of a check is given."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.tolerance import given_in
from ortcheck.config import session_file
from ortcheck.config.session_options import SessionOptions
from ortcheck.config.settings import Settings
from ortcheck.fusion.inventory import Inventory
from ortcheck.graph.load import load, sha256
from ortcheck.graph.model import Model
from ortcheck.inputs import given
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.search import Progress
from ortcheck.report.checked import Subject
from ortcheck.results import RuntimeInfo
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import unoptimized
from ortcheck.variants.variant import Variant


@dataclass(frozen=True)
class Task:
    """A model to check, with its runtime, the user's settings and the source of its samples."""

    subject: Subject
    runtime: Runtime
    settings: Settings
    shipped: SessionOptions | None
    """Those of `--session`."""
    sampling: Sampling
    folder: Path
    """Where the fixes and reproducers go."""
    progress: Progress

    @classmethod
    def open(
        cls, path: Path, runtime: Runtime, settings: Settings, folder: Path, progress: Progress = lambda _: None
    ) -> "Task":
        """Read the user's files. Nothing is run yet."""
        progress("reading the model")
        with ThreadPoolExecutor(1) as beside:
            digest = beside.submit(sha256, path)
            model = load(path, runtime.folder)
        shipped = session_file.read(settings.session).options if settings.session else None
        info = RuntimeInfo(runtime.version, runtime.provider.name)
        subject = Subject(path, digest.result(), model, info, runtime.custom_ops, shipped.threads if shipped else 0)
        sampling = Sampling(model, runtime, settings, given.read(model, settings.inputs, settings.expected))
        return cls(subject, runtime, settings, shipped, sampling, folder, progress)

    @cached_property
    def inventory(self) -> Inventory:
        """The sites of the patterns that can be fused."""
        return Inventory.of(self.subject.model)

    def on(self, model: Model) -> "Task":
        """With an edited copy of the model."""
        return replace(self, subject=replace(self.subject, model=model), sampling=replace(self.sampling, model=model))

    def comparison(self, candidate: Variant, samples: list[Sample]) -> Comparison:
        """A candidate against the unoptimized model, within the user's tolerance."""
        reference = unoptimized(self.runtime, self.subject.model)
        return Comparison(reference, candidate, samples, given_in(self.settings))
