"""ONNX Runtime's own optimization levels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from onnx import parser

from ortcheck import results
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.results import CPU
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants import names
from ortcheck.variants.interface import Choice, Setting

QUANTIZED_OPERATORS = frozenset({"DequantizeLinear", "QLinearConv", "QLinearMatMul", "MatMulInteger"})
"""Those at which a default can trade accuracy for speed."""
_FIRST_WITH_SWITCHES = (1, 8)
_PRECISION = {
    Setting("session.qdq_matmulnbits_accuracy_level", "1"): (1, 19),
    Setting("session.x64quantprecision", "1"): (1, 13),
}
_ANY_MODEL = '<ir_version: 4, opset_import: ["": 9]> any (float[1] x) => (float[1] y) { y = Neg(x) }'


@dataclass(frozen=True)
class Level:
    runtime: Runtime
    level: str
    shipped_threads: int | None = None
    """Given for the options that a user ships; 0 leaves the number to ONNX Runtime."""
    stage = "session"
    patience = 500

    def options(self, choice: Choice) -> SessionOptions:
        config = frozenset((setting.key, setting.value) for setting in choice.settings)
        return SessionOptions(
            results.Level(self.level), choice.without, config, self.shipped_threads or 1, self.runtime.provider
        )

    def apply(self, model: Model, samples: Sequence[Sample], choice: Choice, timeout: float | None = None) -> Outcome:
        options, runtime = self.options(choice), self.runtime
        if self.level == runtime.levels[-1] or self.shipped_threads is not None:
            return runtime.run_as_shipped(model, samples, options, timeout)
        # Unlike a piece, a whole model is run at the highest level in any case.
        if model.is_whole and self.level != "disable" and (same := self._with_same_graph(model, options, timeout)):
            return runtime.run_as_shipped(model, samples, same, timeout)
        return runtime.run(model, samples, options, save=True, timeout=timeout)

    def _with_same_graph(self, model: Model, options: SessionOptions, timeout: float | None) -> SessionOptions | None:
        """The options of the highest level or of the baseline, if that makes the graph that this level would."""
        runtime, highest = self.runtime, replace(options, level=self.runtime.levels[-1])
        top = runtime.run(model, (), highest, save=True, timeout=timeout)
        if not (top.graph and top.steps):
            return None
        fired, own = set(top.fired) - names.ALWAYS_ON, self.transformers()
        if self.level != "basic":
            return highest if fired.issubset(own) else None
        if not fired.isdisjoint(own):
            return None
        ours, plain = (runtime.run(model, (), one, save=True, timeout=timeout).graph for one in (options, UNOPTIMIZED))
        return UNOPTIMIZED if ours and ours is plain else None

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        if self.runtime.release < _FIRST_WITH_SWITCHES or self.level == "disable":
            return []
        transformers = self.transformers()
        everything = self.with_rules(transformers)
        # Last, whole groups of rules: a newer release may have a rule that is not known here.
        lists = [self.with_rules(outcome.fired), everything, [*transformers, *everything]]
        return [list(dict.fromkeys(steps)) for steps in lists if steps]

    def settings(self, model: Model) -> list[Setting]:
        quantized = model.operators & QUANTIZED_OPERATORS
        return [setting for setting, since in _PRECISION.items() if quantized and self.runtime.release >= since]

    def transformers(self) -> list[str]:
        """Those of this level and the ones below, in running order."""
        model = Model(parser.parse_model(_ANY_MODEL), self.runtime.folder)
        found = list(self.runtime.run(model, (), SessionOptions(results.Level(self.level)), save=True).steps)
        if not found:
            levels = self.runtime.levels
            found = [name for level in levels[: levels.index(self.level) + 1] for name in names.UNLOGGED[level].split()]
        return [name for name in found if name not in names.ALWAYS_ON]

    def with_rules(self, transformers: Iterable[str]) -> list[str]:
        """Each rule-based transformer is replaced by its rules."""
        steps = (step for name in transformers for step in names.rules_in(name, self.runtime.release) or [name])
        return [step for step in dict.fromkeys(steps) if step not in names.ALWAYS_ON]


def levels(runtime: Runtime) -> list[Level]:
    """Another provider than the CPU can differ from the reference with no optimization at all."""
    return [Level(runtime, level) for level in ["disable"] * (runtime.provider.name != CPU) + runtime.levels]


def shipped(runtime: Runtime, stored: SessionOptions) -> tuple[Level, Choice]:
    """The options of a `session.json`."""
    level = stored.level if stored.level in ("disable", *runtime.levels) else "all"  # which did what `layout` does now
    if runtime.release < _FIRST_WITH_SWITCHES and (stored.disabled or stored.config):
        raise UncheckedError(f"onnxruntime {runtime.version} cannot take these session options; 1.8 can.")
    settings = [Setting(key, value) for key, value in stored.config]
    return Level(runtime, level, stored.threads), Choice().plus(stored.disabled, settings)


def misspelt(runtime: Runtime, disabled: Iterable[str]) -> list[str]:
    """A sentence for each unknown name. It is no error: a release may have rules that are not listed here."""
    top = Level(runtime, runtime.levels[-1])
    known = [*top.transformers(), *top.with_rules(top.transformers()), *names.ALWAYS_ON]
    return [
        f"No optimizer {name!r} is known in onnxruntime {runtime.version}, which ignores unknown names"
        + (f"; did you mean {close[0]!r}?" if (close := get_close_matches(name, known, n=1)) else ".")
        for name in disabled
        if name not in known
    ]


def names_by_level(runtime: Runtime) -> dict[str, list[str]]:
    """What each level adds; nothing, where the release cannot switch an optimizer off."""
    found: dict[str, list[str]] = {}
    for level in levels(runtime) if runtime.release >= _FIRST_WITH_SWITCHES else ():
        earlier = {name for steps in found.values() for name in steps}
        found[level.level] = [name for name in level.with_rules(level.transformers()) if name not in earlier]
    return found
