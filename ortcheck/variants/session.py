"""A model under ONNX Runtime's session options: the reference, each optimization level, and what a user ships."""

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
"""Those at which a default can trade accuracy for speed."""
# Each with the release that first has it.
_PRECISE_SETTINGS = {
    Setting("session.qdq_matmulnbits_accuracy_level", "1", ends_trade_off=True): (1, 19),
    Setting("session.x64quantprecision", "1", ends_trade_off=True): (1, 13),
}


@dataclass(frozen=True)
class Session(Variant):
    """Its steps are ONNX Runtime's optimizers, and its settings are session config entries."""

    is_exact: bool = False
    """Whether to run the user's very file with these very options, and take no shortcut."""

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        if self.is_exact or self.level is self.runtime.levels[-1]:
            return self.runtime.run_as_shipped(self.model, samples, self.options, timeout)
        if stand_in := self._options_with_same_graph(timeout):
            return self.runtime.run_as_shipped(self.model, samples, stand_in, timeout)
        return self.runtime.run(self.model, samples, self.options, save=True, timeout=timeout)

    def at(self, level: Level) -> Self:
        """The same options at another level."""
        return replace(self, options=replace(self.options, level=level))

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        if not optimizers.can_switch_off(self.runtime) or self.level is Level.DISABLE:
            return []
        transformers = optimizers.transformers(self.runtime, self.level)
        # An optimizer that throws is never logged, and those that are may only have prepared its ground.
        fired = [] if outcome.failure else optimizers.with_rules(self.runtime, outcome.fired)
        everything = optimizers.with_rules(self.runtime, transformers)
        # Last, whole groups of rules: a newer release may have a rule that is not known here.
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
        """The options of the highest level or of the reference, if they make the graph that this level would.

        A whole model is run with those in any case, so this level then needs no run of its own. A piece is not.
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
        own = optimizers.transformers(self.runtime, self.level)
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
    """A session that saves no graph, so only its outputs are judged."""

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        return self.runtime.run(self.model, samples, self.options, timeout=timeout)

    def __str__(self) -> str:
        return f"the outputs at level {self.level}"


@dataclass(frozen=True)
class AsWritten(Variant):
    """A session of the user's very file, whose regions are cut from the model itself, and not from a saved graph."""

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        outcome = self.runtime.run(self.model.source or self.model, samples, self.options, timeout=timeout)
        return replace(outcome, graph=self.model)

    def __str__(self) -> str:
        return f"the graph as written, at level {self.level}"


def unoptimized(runtime: Runtime, model: Model) -> Session:
    """The usual reference: the model on the CPU, with optimization off."""
    return Session(runtime, model, UNOPTIMIZED, is_exact=True)


def levels(runtime: Runtime, model: Model, like: SessionOptions = UNOPTIMIZED) -> list[Session]:
    """Each level on the provider under test, the lowest first, with the optimizers and entries of `like`."""
    options = SessionOptions(disabled=like.disabled, config=like.config, provider=runtime.provider)
    wanted = list(runtime.levels)
    if runtime.provider.name != CPU:  # it can differ from the reference with no optimization at all
        wanted.insert(0, Level.DISABLE)
    return [Session(runtime, model, options).at(level) for level in wanted]


def shipped(runtime: Runtime, model: Model, stored: SessionOptions) -> Session:
    """The options of a `session.json`, as far as this release has them."""
    if not optimizers.can_switch_off(runtime) and (stored.disabled or stored.config):
        raise UncheckedError(f"onnxruntime {runtime.version} cannot take these session options; 1.8 can.")
    provider = runtime.provider
    if provider.name == stored.provider.name:  # --provider adds to its options
        provider = replace(provider, options={**stored.provider.options, **provider.options})
    options = replace(stored, threads=stored.threads or 1, provider=provider)
    if options.level not in (Level.DISABLE, *runtime.levels):
        options = replace(options, level=Level.ALL)  # which did what `layout` does now
    return Session(runtime, model, options, is_exact=True)
