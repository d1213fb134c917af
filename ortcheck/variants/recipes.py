"""The lines that run each offline tool. ortcheck runs these same lines, so what it offers is what it tested."""

from dataclasses import dataclass

from ortcheck.variants.interface import Choice, Setting

RAW_MASK = Setting("use_raw_attention_mask", "True", is_precision=False)
ONNXSIM_STAGES = {"shape_inference": "skip_shape_inference", "constant_folding": "skip_constant_folding"}
_IMPORTS = {
    "transformers": (
        "from onnxruntime.transformers.optimizer import MODEL_TYPES, FusionOptions, optimize_model",
        "FusionOptions",
        "MODEL_TYPES",
    ),
    "onnxruntime-tools": (
        "from onnxruntime_tools.transformers.optimizer import MODEL_CLASSES, BertOptimizationOptions, optimize_model",
        "BertOptimizationOptions",
        "MODEL_CLASSES",
    ),
}


@dataclass(frozen=True)
class Architecture:
    model_type: str = "bert"
    heads: int = 0
    hidden_size: int = 0


def code(tool: str, architecture: Architecture, choice: Choice, *, is_huge: bool = False) -> str:
    """Python that reads the file `source` and writes the file `target`."""
    if tool == "onnxsim":
        stages = "".join(f", {keyword}=True" for name, keyword in ONNXSIM_STAGES.items() if name in choice.without)
        passes = sorted(choice.without - ONNXSIM_STAGES.keys())
        return (
            f"import onnx, onnxsim\nmodel, _ = onnxsim.simplify(source, skipped_optimizers={passes!r}{stages})\n"
            f"onnx.save(model, target{', save_as_external_data=True' * is_huge})\n"
        )
    imports, options, table = _IMPORTS[tool]
    kind, sizes = repr(architecture.model_type), f"{architecture.heads}, {architecture.hidden_size}"
    lines = [imports, f"options = {options}({kind})"]
    lines += [f"options.{setting.key}({setting.value})" for setting in sorted(choice.settings, key=str)]
    for step in sorted(choice.without):
        owner = "__import__('fusion_utils').FusionUtils" if step.startswith("remove_") else f"{table}[{kind}][0]"
        lines.append(f"{owner}.{step} = lambda *args, **kwargs: None")
    lines += [
        f"model = optimize_model(source, {kind}, {sizes}, options, opt_level=0)",
        f"model.save_model_to_file(target{', use_external_data_format=True' * is_huge})",
    ]
    return "\n".join(lines) + "\n"


def for_user(tool: str, architecture: Architecture, choice: Choice, *, is_huge: bool = False) -> str:
    if tool != "onnxsim":
        return 'source, target = "model.onnx", "optimized.onnx"\n' + code(tool, architecture, choice, is_huge=is_huge)
    flags = [f"--{keyword.replace('_', '-')}" for name, keyword in ONNXSIM_STAGES.items() if name in choice.without]
    passes = sorted(choice.without - ONNXSIM_STAGES.keys())
    return (
        " ".join(["onnxsim model.onnx optimized.onnx", *flags, *["--skip-optimization"] * bool(passes), *passes]) + "\n"
    )
