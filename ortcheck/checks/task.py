"""The input of every check: a model with its runtime, settings and samples."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ortcheck.checks import models
from ortcheck.compare import repeatable
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.memo import Memo
from ortcheck.compare.metrics.tolerance import for_optimizers
from ortcheck.config import accepted, session_file
from ortcheck.config.accepted import Accepted
from ortcheck.config.provider import QNN
from ortcheck.config.session_options import SessionOptions
from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import sha256
from ortcheck.graph.model import Model
from ortcheck.inputs import given
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.severity import Policy
from ortcheck.progress import Progress, silent
from ortcheck.results import Finding, Origin, RuntimeInfo
from ortcheck.runtime.machine import cpu_name
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants import session
from ortcheck.variants.session import Session
from ortcheck.variants.variant import Variant


@dataclass(frozen=True)
class CheckedFile:
    """The model file that the user asked to check. It stays the same while fixes are verified."""

    path: Path
    sha256: str
    model: Model
    runtime: RuntimeInfo
    custom_ops: Path | None
    accepted: Accepted
    """The known errors that `--accept` turns into warnings."""


@dataclass(frozen=True)
class Task:
    """A model to check, with its runtime, the user's settings and the source of its samples."""

    subject: CheckedFile
    sampling: Sampling
    shipped: SessionOptions | None
    """The session options that the model ships with, from `--session` or a fix. If None, every level is checked."""
    folder: Path
    """The results folder, which receives the fixes and reproducers."""
    progress: Progress
    proof_round: int = 0
    """The number of remedies applied so far: 0 for the user's model, and more for a fix that is being verified."""
    memo: Memo = field(default_factory=Memo)
    announce: Callable[[Sequence[Finding]], None] = lambda _: None
    """A function that a check calls with its errors as soon as they are certain, if slow work on them follows."""

    @classmethod
    def open(
        cls, path: Path, runtime: Runtime, settings: Settings, folder: Path, progress: Progress = silent
    ) -> "Task":
        """Build a task by reading the model and the other files that the settings name. The model is not run yet."""
        progress("reading the model")
        with ThreadPoolExecutor(1) as executor:
            digest = executor.submit(sha256, path)
            model = models.read(path, runtime, settings)
        shipped = session_file.read(settings.session).options if settings.session else None
        info = RuntimeInfo(runtime.version, runtime.provider.name, cpu_name(), runtime.cpu_features)
        known = accepted.read(settings.accept).for_model(path) if settings.accept else Accepted()
        subject = CheckedFile(path, digest.result(), model, info, runtime.custom_ops, known)
        if settings.dim and model.source is None and runtime.provider.name == QNN:
            settings = replace(settings, dim={name: sizes for name, sizes in settings.dim.items() if len(sizes) > 1})
        samples = given.read_from_settings(settings, model, path)
        sampling = Sampling(model, runtime, settings, samples)
        return cls(subject, sampling, shipped, folder, progress)

    @property
    def model(self) -> Model:
        """The user's model, or an edited copy."""
        return self.sampling.model

    @property
    def runtime(self) -> Runtime:
        """The release of ONNX Runtime under test."""
        return self.sampling.runtime

    @property
    def settings(self) -> Settings:
        """The user's options."""
        return self.sampling.settings

    @property
    def is_proof(self) -> bool:
        """Whether the task verifies a fix. If so, checks skip work that cannot change the verdict."""
        return self.proof_round > 0

    def on(self, model: Model) -> "Task":
        """Return a copy of the task for an edited model. The copy draws its own samples."""
        return replace(self, sampling=replace(self.sampling, model=model))

    def restarted(self) -> "Task":
        """Return the same task without any samples or measurements, so that they are collected again."""
        return replace(self.on(self.model), memo=Memo())

    def without_tolerance(self) -> "Task":
        """Return a copy with the same samples that ignores `--atol` and `--rtol`, and judges by rounding noise."""
        sampling = copy.copy(self.sampling)
        sampling.settings = replace(self.settings, atol=None, rtol=None)
        return replace(self, sampling=sampling)

    def for_proof(self, sampling: Sampling, options: SessionOptions | None = None) -> "Task":
        """Return the task that verifies a fix, with the fix's model in `sampling` and its new `options`, if any."""
        shipped = options or (self.shipped and self.as_shipped.options)
        return replace(
            self,
            sampling=sampling,
            shipped=shipped,
            proof_round=self.proof_round + 1,
            progress=silent,
            announce=lambda _: None,
        )

    @property
    def sessions(self) -> list[Session]:
        """The sessions to check: one for each optimization level, lowest first, or only the shipped options."""
        if self.shipped is None:
            return session.levels(self.runtime, self.model)
        if self.is_proof:  # a fix's options were made for this runtime, so they are used exactly as they are
            return [Session(self.runtime, self.model, self.shipped, is_exact=True)]
        return [session.shipped(self.runtime, self.model, self.shipped)]

    @property
    def as_shipped(self) -> Session:
        """The session that production would use: the model with its shipped options, or else with the defaults."""
        return self.sessions[-1]

    @property
    def samples(self) -> list[Sample]:
        """The samples that can be judged: those on which the unoptimized model runs and gives repeatable results."""
        samples = [sample for sample in self.sampling.drawn.accepted if sample not in self.unrepeatable]
        if self.is_proof and not self.settings.strict:  # edge samples can only give a warning
            return [sample for sample in samples if sample.origin is not Origin.EDGE]
        return samples

    @property
    def usual_samples(self) -> list[Sample]:
        """The samples that can be judged, without the edge-case samples."""
        return [sample for sample in self.samples if sample.origin is not Origin.EDGE]

    @cached_property
    def unrepeatable(self) -> dict[Sample, str]:
        """The samples on which two unoptimized runs give different results, each with the reason.

        Reading this raises `UncheckedError` if that is true of every sample.
        """
        first, model = self.sampling.drawn.accepted, self.model
        if not first or not repeatable.unrepeated(first, self.run_again()):
            return {}
        # That run used ortcheck's working copy of the model, so confirm the difference on the user's own file.
        again = self.runtime.run_uncached(model.source or model, list(first), dirty_memory=True)
        samples = repeatable.unrepeated(first, again)
        if not samples:
            return {}
        if repeatable.depends_on_earlier_runs(self.runtime, model, samples[0], first[samples[0]]):
            self.runtime.use_fresh_sessions()
        reason = repeatable.why_not(self.runtime, model, samples[0])
        if len(samples) == len(first):
            raise UncheckedError(
                f"{reason}. Optimizers cannot be checked without repeatable results; try another release."
            )
        return dict.fromkeys(samples, reason)

    def run_again(self) -> Outcome:
        """Run the unoptimized model a second time, to test that its results repeat, and save its graph.

        Memory is filled with other bytes first, which exposes kernels that leave their output unwritten. A model that
        is expensive to run gets only one sample.
        """
        samples = list(self.sampling.drawn.accepted)
        if self.sampling.is_costly:
            samples = samples[:1]
        return self.runtime.run(self.model, samples, save=True, dirty_memory=True)

    @property
    def policy(self) -> Policy:
        """The policy that decides which faults are errors and which are warnings."""
        return Policy(self.settings.strict, may_accept=self.settings.accept is not None)

    def comparison(self, candidate: Variant, samples: list[Sample]) -> Comparison:
        """Build the comparison of a candidate with the unoptimized model, using the user's tolerance if any."""
        baseline = session.unoptimized(self.runtime, self.model)
        tolerance = for_optimizers(self.settings)
        return Comparison(baseline, candidate, samples, tolerance, is_strict=self.settings.strict, memo=self.memo)
