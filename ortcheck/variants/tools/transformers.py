"""Runs `onnxruntime.transformers.optimizer`, from the ONNX Runtime release under test, as an offline tool."""

from ortcheck.config.settings import Settings
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.variants.tools._fusion_optimizer import FusionOptimizer, setup_code
from ortcheck.variants.variant import Setting

_MODULE = "onnxruntime.transformers.optimizer"
_UNDECLARED_NEEDS = ("onnx", "sympy", "packaging")  # the optimizer imports these, but its environment may lack them
# A model that has all operators of one of these sets probably has a normalization, a GELU or attention to fuse.
_FUSIBLE = ({"Erf"}, {"Gelu"}, {"LayerNormalization"}, {"ReduceMean", "Sqrt"}, {"Tanh", "Pow"}, {"Softmax", "MatMul"})


class Transformers(FusionOptimizer):
    """ONNX Runtime's transformer optimizer, the only offline tool that ortcheck tries by default."""

    title = "Offline transformer optimizer"
    # Import onnx and sympy first, because the optimizer would notice that they are missing only in the middle of a run.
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
        return (
            f"the transformer optimizer cannot start ({reason}); "
            f"run `pip install {needed}` in the environment of the ONNX Runtime under test."
        )

    def offered_settings(self) -> list[Setting]:
        """Return the `use_raw_attention_mask` setting if the model has a Softmax, or else an empty list.

        By default the optimizer reduces an attention mask to a sequence length, which is wrong for left padding.
        """
        return [Setting("use_raw_attention_mask", "True")] if "Softmax" in self.model.operators else []
