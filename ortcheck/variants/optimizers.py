"""Lists ONNX Runtime's optimizers, under the names that `disabled_optimizers` accepts.

ONNX Runtime has two kinds. A graph transformer is a pass over the graph, and the verbose log names it. A rule-based
transformer applies rewrite rules, which are not logged but can be disabled one by one.
"""

from collections.abc import Iterable
from difflib import get_close_matches

from onnx import parser

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.results import Level
from ortcheck.runtime.runner import Runtime

_FIRST_WITH_DISABLED_OPTIMIZERS = (1, 8)
_ANY_MODEL = '<ir_version: 4, opset_import: ["": 9]> any (float[1] x) => (float[1] y) { y = Neg(x) }'

# Rewrite rules are never logged, so they are listed here, each with the minor version of the first release that has it.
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
_MOVED_TO_LEVEL_2 = ("ClipQuantRewrite", "ReluQuantRewrite")  # moved in ONNX Runtime 1.19

LOSSY = frozenset({"WeightBiasQuantization"})
"""The optimizers that give up accuracy on purpose, which is acceptable as long as the error stays small.

WeightBiasQuantization quantizes weights that the model stores as floats.
"""

ALWAYS_ON = frozenset(
    {"EnsureUniqueDQForNodeUnit", "RemoveDuplicateCastTransformer", "CastFloat16Transformer", "MemcpyTransformer"}
)
"""The graph transformers that run even with optimization disabled."""

# The transformers that each level adds, for releases before 1.17, which do not log them. ONNX Runtime ignores a name
# that it does not know, so one list serves all those releases.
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
    """Return True if this ONNX Runtime release accepts `disabled_optimizers` and session config entries."""
    return runtime.release >= _FIRST_WITH_DISABLED_OPTIMIZERS


def transformers(runtime: Runtime, level: Level, provider: Provider | None = None) -> list[str]:
    """Return the graph transformers that run at `level`, including those of lower levels, in running order.

    The names come from the log of loading a one-node model, or from a built-in list for a release that logs none.
    Transformers that run even with optimization disabled are left out. If `provider` is a `--target`, the list is
    that machine's.
    """
    model = Model(parser.parse_model(_ANY_MODEL), runtime.folder)
    options = SessionOptions(level, provider=provider if provider and provider.is_target else Provider())
    found = list(runtime.run(model, (), options, save=True).steps)
    if not found:
        for lower in runtime.levels[: runtime.levels.index(level) + 1]:
            found += _UNLOGGED[lower].split()
    return [name for name in found if name not in ALWAYS_ON]


def with_rules(runtime: Runtime, names: Iterable[str]) -> list[str]:
    """Return the transformer `names` with each rule-based transformer replaced by the rewrite rules that it applies.

    Duplicates, and transformers that run even with optimization disabled, are left out.
    """
    steps = []
    for name in names:
        steps += _rules_in(name, runtime.release) or [name]
    return [step for step in dict.fromkeys(steps) if step not in ALWAYS_ON]


def by_level(runtime: Runtime) -> dict[Level, list[str]]:
    """Return the optimizers that each graph optimization level adds to the levels below it.

    The result is empty if the release cannot disable optimizers.
    """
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
    """Return a note for each optimizer name in `disabled` that is not known for this release, with a likely correction.

    An unknown name is not an error, because a release may have rewrite rules that this module does not list.
    """
    groups = transformers(runtime, runtime.levels[-1])
    known = [*groups, *with_rules(runtime, groups), *ALWAYS_ON]
    notes = []
    for name in sorted(set(disabled).difference(known)):
        note = f"No optimizer {name!r} is known in onnxruntime {runtime.version}, which ignores unknown names"
        close = get_close_matches(name, known, n=1)
        notes.append(f"{note}; did you mean {close[0]!r}?" if close else f"{note}.")
    return notes


def _rules_in(transformer: str, release: tuple[int, ...]) -> list[str]:
    """Return the rewrite rules that `transformer` applies in this release, or an empty list if it is not rule-based."""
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
