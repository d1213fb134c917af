"""onnxscript's optimizer, which PyTorch's default exporter runs: a few passes, and rewrite rules.

It has no option to leave a step out, so the script makes that step do nothing.
"""

from ortcheck.variants.tool import Tool

# A rule goes by its variable, as many have no name. Its commuted copies share its replacement.
_SETUP = """\
import onnxscript.optimizer
try:  # none of this is public
    from onnx_ir.passes import common as passes
    from onnxscript.optimizer._constant_folding import FoldConstantsPass
    from onnxscript.rewriter import _DEFAULT_REWRITE_RULES, RewriteRule
    from onnxscript.rewriter.rules import common
    names = {rule._replacement_pattern: name for name, rule in vars(common).items() if isinstance(rule, RewriteRule)}
    rules = [names.get(rule._replacement_pattern) for rule in _DEFAULT_REWRITE_RULES if rule.try_rewrite]
    clean_ups = ["RemoveUnusedNodesPass", "LiftConstantsToInitializersPass", "LiftSubgraphInitializersToMainGraphPass",
        "DeduplicateInitializersPass", "CommonSubexpressionEliminationPass"]
    present = [name for name in ["InlinePass", *clean_ups] if hasattr(passes, name)]
    steps = [*present, "FoldConstantsPass", *dict.fromkeys(filter(None, rules))]
except (ImportError, AttributeError):
    steps = []
"""
_WITHOUT_RULES = """\
from onnxscript.rewriter import _DEFAULT_REWRITE_RULES, rules
for left_out in [{rules}]:
    for rule in _DEFAULT_REWRITE_RULES:
        if rule._replacement_pattern is left_out._replacement_pattern:
            rule.try_rewrite = lambda *args, **kwargs: None
"""
_WITHOUT_PASS = """\
from {module} import {name}
{name}.call = lambda _, model: ir.passes.PassResult(model, False)
"""
_FOLDING, _ITS_MODULE = "FoldConstantsPass", "onnxscript.optimizer._constant_folding"


class Onnxscript(Tool):
    """The rules come last among its steps, so one is blamed before a pass that enables it."""

    title = "onnxscript's optimizer"
    setup = _SETUP
    remedy = 'install ortcheck with its extra, as in pip install ".[onnxscript]"'

    def script(self) -> str:
        passes = sorted(step for step in self.skipped if step.endswith("Pass"))
        rules = sorted(self.skipped.difference(passes))
        text = "import onnx, onnxscript.optimizer\n"
        if rules:
            text += _WITHOUT_RULES.format(rules=", ".join(f"rules.common.{name}" for name in rules))
        if passes:
            text += "import onnx_ir as ir\n"
        for name in passes:
            text += _WITHOUT_PASS.format(module=_ITS_MODULE if name == _FOLDING else "onnx_ir.passes.common", name=name)
        saving = ", save_as_external_data=True" if self.needs_external_data else ""
        return f"{text}model = onnxscript.optimizer.optimize(onnx.load(source))\nonnx.save(model, target{saving})\n"
