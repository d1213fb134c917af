"""onnxruntime-tools, the transformer optimizer's standalone copy of 2021."""

from ortcheck.variants.tools._fusion_optimizer import FusionOptimizer, setup_code

_MODULE = "onnxruntime_tools.transformers.optimizer"


class OnnxruntimeTools(FusionOptimizer):
    """It runs in ortcheck's own environment, as an extra."""

    title = "onnxruntime-tools"
    setup = setup_code(_MODULE, "MODEL_CLASSES")
    remedy = 'install ortcheck with its extra, as in pip install ".[onnxruntime-tools]"'
    import_line = f"from {_MODULE} import MODEL_CLASSES, BertOptimizationOptions, optimize_model"
    options_class = "BertOptimizationOptions"
    table = "MODEL_CLASSES"
