"""Runs onnxscript's optimizer, which PyTorch's default exporter applies, as an offline tool.

The optimizer consists of a few passes and a set of rewrite rules. It has no option to skip one, so the script replaces
a skipped pass or rule with a no-op.
"""

from ortcheck.variants.tool import Tool

# Many rewrite rules have no name, so each is named after the variable that holds it. Rules are matched by their
# replacement pattern, which a rule shares with its copies for commuted operands.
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
_FOLDING_PASS = "FoldConstantsPass"
_FOLDING_MODULE = "onnxscript.optimizer._constant_folding"


class Onnxscript(Tool):
    """The onnxscript optimizer, `onnxscript.optimizer.optimize`.

    Its rewrite rules are listed after its passes, so that a fault is attributed to a rule rather than to a pass that
    only enables the rule.
    """

    title = "onnxscript's optimizer"
    setup = _SETUP
    install_hint = 'install ortcheck with its extra, as in pip install ".[onnxscript]"'

    def script(self) -> str:
        passes = sorted(step for step in self.skipped if step.endswith("Pass"))
        rules = sorted(self.skipped.difference(passes))
        text = "import onnx, onnxscript.optimizer\n"
        if rules:
            text += _WITHOUT_RULES.format(rules=", ".join(f"rules.common.{name}" for name in rules))
        if passes:
            text += "import onnx_ir as ir\n"
        for name in passes:
            module = _FOLDING_MODULE if name == _FOLDING_PASS else "onnx_ir.passes.common"
            text += _WITHOUT_PASS.format(module=module, name=name)
        saving = ", save_as_external_data=True" if self.needs_external_data else ""
        return f"{text}model = onnxscript.optimizer.optimize(onnx.load(source))\nonnx.save(model, target{saving})\n"
