"""The names that ONNX Runtime's `disabled_optimizers` takes and its log does not tell."""

# Rewrite rules are never logged. With each, the release that first had it.
RULES = {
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
_LEVEL_2_RULES = ("ClipQuantRewrite", "ReluQuantRewrite", "GemmTransposeFusion")

LOSSY = frozenset({"WeightBiasQuantization"})
"""It quantizes weights that the model keeps as floats: a trade-off, as long as the error stays small."""

ALWAYS_ON = frozenset(
    {"EnsureUniqueDQForNodeUnit", "RemoveDuplicateCastTransformer", "CastFloat16Transformer", "MemcpyTransformer"}
)

# Releases before 1.17 log no transformer either. A name that a release lacks does no harm.
UNLOGGED = {
    "basic": """Level1_RuleBasedTransformer DoubleQDQPairsRemover ConstantSharing CommonSubexpressionElimination
        ConstantFolding MatMulAddFusion ReshapeFusion FreeDimensionOverrideTransformer QDQPropagationTransformer
        TransposeOptimizer""",
    "extended": """TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer QDQSelectorActionTransformer
        QDQTransformer GemmActivationFusion MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion
        ConvActivationFusion GeluFusion LayerNormFusion SimplifiedLayerNormFusion AttentionFusion
        EmbedLayerNormFusion GatherToSplitFusion GatherToSliceFusion MatmulTransposeFusion BiasGeluFusion
        BiasSoftmaxFusion BiasDropoutFusion SkipLayerNormFusion FastGeluFusion QuickGeluFusion MatMulScaleFusion
        MatMulActivationFusion QDQFinalCleanupTransformer""",
    "all": "NchwcTransformer NhwcTransformer ConvAddActivationFusion",
}


def rules_in(transformer: str, release: tuple[int, ...]) -> list[str]:
    """The rules that a transformer applies; none, unless it is a rule-based one."""
    rules = [rule for rule, minor in RULES.items() if release >= (1, minor)]
    if transformer == "Level1_RuleBasedTransformer":
        moved = _LEVEL_2_RULES[:2] if release >= (1, 19) else ()
        return [rule for rule in rules if rule not in moved] + ["ShapeToInitializer"] * (release < (1, 10))
    return list(_LEVEL_2_RULES) if transformer == "Level2_RuleBasedTransformer" else []
