"""The names of ONNX Runtime's optimizers, as `disabled_optimizers` takes them.

A transformer is a pass over the graph, and the log names it. A rule-based one applies rewrite rules, which can be
switched off one by one.
"""

from collections.abc import Iterable
from difflib import get_close_matches

from onnx import parser

from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.results import Level
from ortcheck.runtime.runner import Runtime

_FIRST_WITH_SWITCHES = (1, 8)
_ANY_MODEL = '<ir_version: 4, opset_import: ["": 9]> any (float[1] x) => (float[1] y) { y = Neg(x) }'

# Rewrite rules are never logged. With each, the release that first had it.
_RULES = {
    "EliminateIdentity": 3,
    "EliminateSlice": 3,
    "UnsqueezeElimination": 3,
    "EliminateDropout": 3,
    "ExpandElimination": 3,
    "CastElimination": 3,
    "PreShapeNodeElimination": 16,
    "NoopElimination": 8,
    "DivMulFusion": 8,
    "FuseReluClip": 3,
    "GemmSumFusion": 10,
    "GemmTransposeFusion": 8,
    "NotWhereFusion": 8,
    "ConvAddFusion": 3,
    "ConvMulFusion": 3,
    "ConvBNFusion": 3,
    "Pad_Fusion": 17,
    "MatMul_BatchNormalization_Fusion": 17,
    "LabelEncoderFusion": 18,
    "ClipQuantRewrite": 12,
    "ReluQuantRewrite": 8,
}
_MOVED_TO_LEVEL_2 = ("ClipQuantRewrite", "ReluQuantRewrite")  # in 1.19

LOSSY = frozenset({"WeightBiasQuantization"})
"""It quantizes weights that the model keeps as floats: a trade-off, as long as the error stays small."""

ALWAYS_ON = frozenset(
    {"EnsureUniqueDQForNodeUnit", "RemoveDuplicateCastTransformer", "CastFloat16Transformer", "MemcpyTransformer"}
)
"""These run with optimization off too."""

# Releases before 1.17 log no transformer either. A name that a release lacks does no harm.
_UNLOGGED = {
    Level.BASIC: """Level1_RuleBasedTransformer DoubleQDQPairsRemover ConstantSharing CommonSubexpressionElimination
        ConstantFolding MatMulAddFusion ReshapeFusion FreeDimensionOverrideTransformer QDQPropagationTransformer
        TransposeOptimizer""",
    Level.EXTENDED: """TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer QDQSelectorActionTransformer
        QDQTransformer GemmActivationFusion MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion
        ConvActivationFusion GeluFusion LayerNormFusion SimplifiedLayerNormFusion AttentionFusion
        EmbedLayerNormFusion GatherToSplitFusion GatherToSliceFusion MatmulTransposeFusion BiasGeluFusion
        BiasSoftmaxFusion BiasDropoutFusion SkipLayerNormFusion FastGeluFusion QuickGeluFusion MatMulScaleFusion
        MatMulActivationFusion QDQFinalCleanupTransformer""",
    Level.ALL: "NchwcTransformer NhwcTransformer ConvAddActivationFusion",
}


def can_switch_off(runtime: Runtime) -> bool:
    """Whether this release takes `disabled_optimizers` and config entries."""
    return runtime.release >= _FIRST_WITH_SWITCHES


def transformers(runtime: Runtime, level: Level) -> list[str]:
    """Those of this level and the ones below, in running order."""
    model = Model(parser.parse_model(_ANY_MODEL), runtime.folder)
    found = list(runtime.run(model, (), SessionOptions(level), save=True).steps)
    if not found:
        for lower in runtime.levels[: runtime.levels.index(level) + 1]:
            found += _UNLOGGED[lower].split()
    return [name for name in found if name not in ALWAYS_ON]


def with_rules(runtime: Runtime, names: Iterable[str]) -> list[str]:
    """These transformers, with each rule-based one replaced by its rules."""
    steps = []
    for name in names:
        steps += _rules_in(name, runtime.release) or [name]
    return [step for step in dict.fromkeys(steps) if step not in ALWAYS_ON]


def by_level(runtime: Runtime) -> dict[Level, list[str]]:
    """What each level adds; nothing, where the release cannot switch an optimizer off."""
    if not can_switch_off(runtime):
        return {}
    found = {}
    earlier: set[str] = set()
    for level in runtime.levels:
        steps = with_rules(runtime, transformers(runtime, level))
        found[level] = [step for step in steps if step not in earlier]
        earlier.update(steps)
    return found


def notes_on_unknown(runtime: Runtime, disabled: Iterable[str]) -> list[str]:
    """A sentence for each unknown name. It is no error: a release may have rules that are not listed here."""
    groups = transformers(runtime, runtime.levels[-1])
    known = [*groups, *with_rules(runtime, groups), *ALWAYS_ON]
    notes = []
    for name in sorted(set(disabled).difference(known)):
        note = f"No optimizer {name!r} is known in onnxruntime {runtime.version}, which ignores unknown names"
        close = get_close_matches(name, known, n=1)
        notes.append(f"{note}; did you mean {close[0]!r}?" if close else f"{note}.")
    return notes


def _rules_in(transformer: str, release: tuple[int, ...]) -> list[str]:
    """The rules that a transformer applies; none, unless it is a rule-based one."""
    if transformer == "Level2_RuleBasedTransformer":
        return [*_MOVED_TO_LEVEL_2, "GemmTransposeFusion"]
    if transformer != "Level1_RuleBasedTransformer":
        return []
    rules = [rule for rule, minor in _RULES.items() if release >= (1, minor)]
    if release >= (1, 19):
        rules = [rule for rule in rules if rule not in _MOVED_TO_LEVEL_2]
    if release < (1, 10):
        rules.append("ShapeToInitializer")
    return rules
