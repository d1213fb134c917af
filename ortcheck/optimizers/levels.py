"""ONNX Runtime's own optimization levels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from onnx import parser

from ortcheck.graph.model import Model
from ortcheck.optimizers import names
from ortcheck.optimizers.interface import Choice, Setting
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Options, Outcome, Sample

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
    stage = "session"

    def options(self, choice: Choice) -> Options:
        return Options(self.level, choice.without, frozenset((s.key, s.value) for s in choice.settings))

    def apply(self, model: Model, samples: Sequence[Sample], choice: Choice, timeout: float | None = None) -> Outcome:
        options, run = self.options(choice), self.runtime.run
        if model.source is None or self.level != self.runtime.levels[-1]:
            return run(model, samples, options, save=True, timeout=timeout)
        # What ships is the user's very file under default options, with nothing saved.
        live = run(model.source, samples, options, timeout=timeout)
        if live.failure and live.failure.kind == "hang":
            return live
        saved = run(model, (), options, save=True, timeout=timeout)
        return replace(live, graph=saved.graph, steps=saved.steps, fired=saved.fired)

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        if self.runtime.release < _FIRST_WITH_SWITCHES:
            return []
        transformers = self.transformers()
        everything = self.with_rules(transformers)
        # Last, whole groups of rules: a newer release may have a rule that is not known here.
        lists = [self.with_rules(outcome.fired), everything, [*transformers, *everything]]
        return [list(dict.fromkeys(steps)) for steps in lists if steps]

    def settings(self, model: Model) -> list[Setting]:
        quantized = model.operators & {"DequantizeLinear", "QLinearConv", "QLinearMatMul", "MatMulInteger"}
        return [setting for setting, since in _PRECISION.items() if quantized and self.runtime.release >= since]

    def transformers(self) -> list[str]:
        """Those of this level and the ones below, in running order."""
        model = Model(parser.parse_model(_ANY_MODEL), self.runtime.folder)
        found = list(self.runtime.run(model, (), Options(self.level), save=True).steps)
        if not found:
            levels = self.runtime.levels
            found = [name for level in levels[: levels.index(self.level) + 1] for name in names.UNLOGGED[level].split()]
        return [name for name in found if name not in names.ALWAYS_ON]

    def with_rules(self, transformers: Iterable[str]) -> list[str]:
        """Each rule-based transformer is replaced by its rules."""
        steps = (step for name in transformers for step in names.rules_in(name, self.runtime.release) or [name])
        return [step for step in dict.fromkeys(steps) if step not in names.ALWAYS_ON]


def levels(runtime: Runtime) -> list[Level]:
    return [Level(runtime, level) for level in runtime.levels]


def names_by_level(runtime: Runtime) -> dict[str, list[str]]:
    """What each level adds; nothing, where the release cannot switch an optimizer off."""
    found: dict[str, list[str]] = {}
    for level in levels(runtime) if runtime.release >= _FIRST_WITH_SWITCHES else ():
        earlier = {name for steps in found.values() for name in steps}
        found[level.level] = [name for name in level.with_rules(level.transformers()) if name not in earlier]
    return found
