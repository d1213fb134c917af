"""Runs a model in an ONNX Runtime session: unoptimized, at each optimization level, or as the user deploys it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.results import CPU, Level
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants import optimizers
from ortcheck.variants.variant import Setting, Variant

QUANTIZED_OPERATORS = frozenset({"DequantizeLinear", "QLinearConv", "QLinearMatMul", "MatMulInteger"})
"""The quantized operators for which ONNX Runtime's default settings can give up accuracy for speed."""
# The config entries that restore that accuracy, each with the first release that has it.
_PRECISE_SETTINGS = {
    Setting("session.qdq_matmulnbits_accuracy_level", "1", ends_trade_off=True): (1, 19),
    Setting("session.x64quantprecision", "1", ends_trade_off=True): (1, 13),
}


@dataclass(frozen=True)
class Session(Variant):
    """A variant that runs the model in an ONNX Runtime session with the given options.

    Its steps are ONNX Runtime's optimizers, and its settings are session config entries.
    """

    is_exact: bool = False
    """Whether to always run the user's original file with exactly these options, and never reuse an equivalent run."""

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        if self.is_exact or self.level is self.runtime.levels[-1]:
            return self.runtime.run_as_shipped(self.model, samples, self.options, timeout)
        if equivalent := self._options_with_same_graph(timeout):
            return self.runtime.run_as_shipped(self.model, samples, equivalent, timeout)
        return self.runtime.run(self.model, samples, self.options, save=True, timeout=timeout)

    def at(self, level: Level) -> Self:
        """Return a copy of this session with the graph optimization level set to `level`."""
        return replace(self, options=replace(self.options, level=level))

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        if not optimizers.can_switch_off(self.runtime) or self.level is Level.DISABLE:
            return []
        transformers = optimizers.transformers(self.runtime, self.level, self.options.provider)
        # An optimizer that throws is not logged, so after a failure the logged optimizers may not include the culprit.
        fired = [] if outcome.failure else optimizers.with_rules(self.runtime, outcome.fired)
        everything = optimizers.with_rules(self.runtime, transformers)
        # The widest list adds the rule-based transformers, as a newer release may have a rewrite rule not listed here.
        with_groups = list(dict.fromkeys([*transformers, *everything]))
        return [steps for steps in (fired, everything, with_groups) if steps]

    def without(self, steps: Iterable[str]) -> Self:
        return replace(self, options=self.options.without(steps))

    def is_lossy(self, step: str) -> bool:
        return step in optimizers.LOSSY

    def offered_settings(self) -> list[Setting]:
        if self.model.operators.isdisjoint(QUANTIZED_OPERATORS):
            return []
        return [setting for setting, since in _PRECISE_SETTINGS.items() if self.runtime.release >= since]

    def settings(self) -> list[Setting]:
        return [Setting(key, value) for key, value in sorted(self.options.config)]

    def with_settings(self, settings: Iterable[Setting]) -> Self:
        entries = {setting.key: setting.value for setting in settings}
        return replace(self, options=replace(self.options, config=frozenset(entries.items())))

    def _options_with_same_graph(self, timeout: float | None) -> SessionOptions | None:
        """Return the options of the highest level, or unoptimized options, if they give the same graph as this level.

        A whole model is run with both of those anyway, so this level can reuse the cached run. Returns None if neither
        is known to give the same graph, or if the model is only an extracted part, which has no such cached runs.
        """
        if not self.model.is_whole or self.level is Level.DISABLE:
            return None

        def load(options: SessionOptions) -> Outcome:
            return self.runtime.run(self.model, (), options, save=True, timeout=timeout)

        highest = replace(self.options, level=self.runtime.levels[-1])
        at_highest = load(highest)
        if not (at_highest.graph and at_highest.steps):
            return None
        fired = set(at_highest.fired) - optimizers.ALWAYS_ON
        own = optimizers.transformers(self.runtime, self.level, self.options.provider)
        if self.level is not Level.BASIC:
            return highest if fired.issubset(own) else None
        if not (fired.isdisjoint(own) and self.is_on_cpu):
            return None
        graph = load(self.options).graph
        return UNOPTIMIZED if graph and graph is load(UNOPTIMIZED).graph else None

    def __str__(self) -> str:
        words = [f"level {self.level}"]
        if self.options.disabled:
            words.append(f"without {', '.join(sorted(self.options.disabled))}")
        words.extend(f"with {setting}" for setting in self.settings())
        return " ".join(words)


@dataclass(frozen=True)
class Outputs(Variant):
    """A variant that runs a session without saving the optimized graph, so only the model's outputs can be compared."""

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        return self.runtime.run(self.model, samples, self.options, timeout=timeout)

    def __str__(self) -> str:
        return f"the outputs at level {self.level}"


@dataclass(frozen=True)
class AsWritten(Variant):
    """A variant that runs the user's original file, and reports the file's own graph as the graph that ran.

    Graph regions for a comparison are therefore extracted from the model as written, not from the optimized graph that
    ONNX Runtime would save.
    """

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        outcome = self.runtime.run(self.model.source or self.model, samples, self.options, timeout=timeout)
        return replace(outcome, graph=self.model)

    def __str__(self) -> str:
        return f"the graph as written, at level {self.level}"


def unoptimized(runtime: Runtime, model: Model) -> Session:
    """Return the usual baseline: a session that runs `model` on the CPU with graph optimization disabled."""
    return Session(runtime, model, UNOPTIMIZED, is_exact=True)


def levels(runtime: Runtime, model: Model, like: SessionOptions = UNOPTIMIZED) -> list[Session]:
    """Return a session for each graph optimization level on the execution provider under test, the lowest level first.

    Each session has the disabled optimizers and the config entries of `like`.
    """
    options = SessionOptions(disabled=like.disabled, config=like.config, provider=runtime.provider)
    wanted = list(runtime.levels)
    if runtime.provider.name != CPU:  # another provider can differ from the CPU even with optimization disabled
        wanted.insert(0, Level.DISABLE)
    return [Session(runtime, model, options).at(level) for level in wanted]


def shipped(runtime: Runtime, model: Model, stored: SessionOptions) -> Session:
    """Return a session with the options that the user deploys (`stored`, from `session.json`), adapted to this release.

    Raises `UncheckedError` if the options disable optimizers or set config entries, and the release is too old for
    that.
    """
    if not optimizers.can_switch_off(runtime) and (stored.disabled or stored.config):
        raise UncheckedError(
            f"onnxruntime {runtime.version} cannot disable optimizers or set session config entries; use 1.8 or later."
        )
    provider = runtime.provider
    if (
        provider.name == stored.provider.name
    ):  # options from --provider are added to the stored ones, and take precedence
        provider = replace(provider, options={**stored.provider.options, **provider.options})
    options = replace(stored, provider=provider)
    if options.level not in (Level.DISABLE, *runtime.levels):
        options = replace(options, level=Level.ALL)  # a release without the `layout` level does that work at `all`
    return Session(runtime, model, options, is_exact=True)
