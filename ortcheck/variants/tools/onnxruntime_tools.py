"""Runs `onnxruntime-tools`, a standalone copy of the transformer optimizer from 2021, as an offline tool."""

from ortcheck.variants.tools._fusion_optimizer import FusionOptimizer, setup_code

_MODULE = "onnxruntime_tools.transformers.optimizer"


class OnnxruntimeTools(FusionOptimizer):
    """The `onnxruntime-tools` optimizer, which is installed in ortcheck's own environment as an optional extra."""

    title = "onnxruntime-tools"
    setup = setup_code(_MODULE, "MODEL_CLASSES")
    install_hint = 'install ortcheck with its extra, as in pip install ".[onnxruntime-tools]"'
    import_line = f"from {_MODULE} import MODEL_CLASSES, BertOptimizationOptions, optimize_model"
    options_class = "BertOptimizationOptions"
    table = "MODEL_CLASSES"
