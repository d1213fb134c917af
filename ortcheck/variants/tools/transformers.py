"""`onnxruntime.transformers.optimizer`, which is part of the runtime under test."""

from ortcheck.config.settings import Settings
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.variants.tools._fusion_optimizer import FusionOptimizer, setup_code
from ortcheck.variants.variant import Setting

_MODULE = "onnxruntime.transformers.optimizer"
_UNDECLARED_NEEDS = ("onnx", "sympy", "packaging")
# The operators of a norm, a GELU or attention, in each usual spelling.
_FUSIBLE = ({"Erf"}, {"Gelu"}, {"LayerNormalization"}, {"ReduceMean", "Sqrt"}, {"Tanh", "Pow"}, {"Softmax", "MatMul"})


class Transformers(FusionOptimizer):
    """The only optimizer that is tried unasked."""

    title = "Offline transformer optimizer"
    # The optimizer itself would only miss onnx and sympy halfway through.
    setup = "import onnx, sympy\n" + setup_code(_MODULE, "MODEL_TYPES")
    import_line = f"from {_MODULE} import MODEL_TYPES, FusionOptions, optimize_model"
    options_class = "FusionOptions"
    table = "MODEL_TYPES"

    @classmethod
    def is_default(cls, model: Model, settings: Settings) -> bool:
        if settings.model_type:
            return True
        return not settings.session and any(operators <= model.operators for operators in _FUSIBLE)

    @classmethod
    def interpreter(cls, runtime: Runtime) -> str:
        return runtime.python

    @classmethod
    def why_not_started(cls, runtime: Runtime, reason: str, missing_module: str) -> str:
        package = missing_module.partition(".")[0]
        if package == "onnxruntime":
            return f"onnxruntime {runtime.version} has no transformer optimizer; try --tool onnxruntime-tools."
        needed = " ".join(dict.fromkeys([*_UNDECLARED_NEEDS, package])).strip()
        return f"the transformer optimizer cannot start ({reason}); pip install {needed} beside that runtime."

    def offered_settings(self) -> list[Setting]:
        """By default it takes an attention mask for a length, which is wrong under left padding."""
        return [Setting("use_raw_attention_mask", "True")] if "Softmax" in self.model.operators else []
