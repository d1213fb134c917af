"""What every check is given."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ortcheck.compare import repeatable
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.memo import Memo
from ortcheck.compare.metrics.tolerance import for_optimizers
from ortcheck.config import accepted, session_file
from ortcheck.config.accepted import Accepted
from ortcheck.config.session_options import SessionOptions
from ortcheck.config.settings import Settings
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import load, sha256
from ortcheck.graph.model import Model
from ortcheck.inputs import given
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.search import Progress
from ortcheck.isolate.severity import Policy
from ortcheck.results import Origin, RuntimeInfo
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants import session
from ortcheck.variants.session import Session
from ortcheck.variants.variant import Variant


@dataclass(frozen=True)
class CheckedFile:
    """The file that the user asked about."""

    path: Path
    sha256: str
    model: Model
    runtime: RuntimeInfo
    custom_ops: Path | None
    threads: int
    """As the user's own session options have it, or 0."""
    accepted: Accepted


@dataclass(frozen=True)
class Task:
    """A model to check, with its runtime, the user's settings and the source of its samples."""

    subject: CheckedFile
    sampling: Sampling
    shipped: SessionOptions | None
    """The options of `--session` or of a fix. Without them, every level is checked."""
    folder: Path
    """Where the fixes and reproducers go."""
    progress: Progress
    proof_round: int = 0
    """0 for the user's model. For a fix under proof, the number of remedies in it."""
    memo: Memo = field(default_factory=Memo)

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
        known = accepted.read(settings.accept).for_model(path) if settings.accept else Accepted()
        threads = shipped.threads if shipped else 0
        subject = CheckedFile(path, digest.result(), model, info, runtime.custom_ops, threads, known)
        samples = given.named_in(settings, model, path)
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
        """Whether a fix is being checked. Work that cannot change the verdict is then left out."""
        return self.proof_round > 0

    def on(self, model: Model) -> "Task":
        """Return the same task for an edited copy of the model, which draws its own samples."""
        return replace(self, sampling=replace(self.sampling, model=model))

    def without_tolerance(self) -> "Task":
        """Return the task with the same samples, to be judged against measured noise."""
        sampling = copy.copy(self.sampling)
        sampling.settings = replace(self.settings, atol=None, rtol=None)
        return replace(self, sampling=sampling)

    def for_proof(self, sampling: Sampling, options: SessionOptions | None = None) -> "Task":
        """Return the task that checks a fix: another model, or the same one under other options."""
        shipped = options or (self.shipped and self.as_shipped.options)
        return replace(
            self, sampling=sampling, shipped=shipped, proof_round=self.proof_round + 1, progress=lambda _: None
        )

    @property
    def sessions(self) -> list[Session]:
        """The ways in which the model may be run, the lowest level first."""
        if self.shipped is None:
            return session.levels(self.runtime, self.model)
        if self.is_proof:  # these options were made for this runtime
            return [Session(self.runtime, self.model, self.shipped, is_exact=True)]
        return [session.shipped(self.runtime, self.model, self.shipped)]

    @property
    def as_shipped(self) -> Session:
        """The model under its own session options, or else under the default ones."""
        return self.sessions[-1]

    @property
    def samples(self) -> list[Sample]:
        """The samples that can be judged, as the unoptimized model runs on them and repeats its results."""
        samples = [sample for sample in self.sampling.drawn.accepted if sample not in self.unrepeatable]
        if self.is_proof and not self.settings.strict:  # edge samples can only give a warning
            return [sample for sample in samples if sample.origin is not Origin.EDGE]
        return samples

    @property
    def usual_samples(self) -> list[Sample]:
        """The same without the edge samples."""
        return [sample for sample in self.samples if sample.origin is not Origin.EDGE]

    @cached_property
    def unrepeatable(self) -> dict[Sample, str]:
        """The samples on which two unoptimized runs disagree, with the reason. Raises `UncheckedError` if all do."""
        first, model = self.sampling.drawn.accepted, self.model
        if not first or not repeatable.unrepeated(first, self.run_again()):
            return {}
        # That was the working copy, so ask the user's very file too.
        again = self.runtime.run_afresh(model.source or model, list(first), dirty_memory=True)
        samples = repeatable.unrepeated(first, again)
        if not samples:
            return {}
        reason = repeatable.why_not(self.runtime, model, samples[0])
        if len(samples) == len(first):
            raise UncheckedError(f"{reason}. So no optimizer can be judged; try another release.")
        return dict.fromkeys(samples, reason)

    def run_again(self) -> Outcome:
        """Run the unoptimized model a second time, in the load that saves its graph. A costly one gets one sample."""
        samples = list(self.sampling.drawn.accepted)
        if self.sampling.is_costly:
            samples = samples[:1]
        return self.runtime.run(self.model, samples, save=True, dirty_memory=True)

    @property
    def policy(self) -> Policy:
        """Which faults of a search are errors."""
        return Policy(self.settings.strict, may_accept=self.settings.accept is not None)

    def comparison(self, candidate: Variant, samples: list[Sample]) -> Comparison:
        """Build the comparison of a candidate with the unoptimized model, within the user's tolerance."""
        baseline = session.unoptimized(self.runtime, self.model)
        return Comparison(baseline, candidate, samples, for_optimizers(self.settings), memo=self.memo)
