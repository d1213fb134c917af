"""Takes one mismatch through locate, blame and reduce."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from ortcheck.compare import repeatable
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.noise import NEGLIGIBLE
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.isolate.blame import blame
from ortcheck.isolate.disguise import disguise
from ortcheck.isolate.hunt import Case, Hunt
from ortcheck.isolate.locate import locate
from ortcheck.isolate.reduce import Holds, reduce
from ortcheck.variants.interface import Choice, Optimizer, Setting

_ALWAYS_REDUCED = 16  # nodes
_DISGUISES = 30
_STRIKING = 0.05  # of the peak; a reproducer stays above it, or above half of what it began with


@dataclass(frozen=True)
class Fault:
    mismatch: Mismatch
    optimizer: Optimizer
    """The first that shows it."""
    case: Case
    """The smallest model found that has it."""
    nodes: frozenset[int]
    culprits: tuple[str, ...] = ()
    can_switch_off: bool = True
    """False where the culprits are only the operators that the optimizer put in."""
    real_values: tuple[str, ...] | None = None
    """The tensors of `case` that hold the user's values; None if it was not made for sharing."""
    setting: Setting | None = None
    """What cures it with every step left on."""
    is_trade_off: bool = False
    is_error: bool = True


class UnsoundReferenceError(UncheckedError):
    """The unoptimized run does not repeat where the mismatch shows, so nothing can be blamed for it."""


def isolate(hunt: Hunt, model: Model, highest: Optimizer, *, thorough: bool = True) -> Fault | None:
    """None if the mismatch moves no output, and does not show in any piece of the model that is run live either."""
    mismatch, runtime = hunt.mismatch, hunt.bench.runtime
    site = locate(hunt, Case(model, (mismatch.sample,) if mismatch.sample else ()))
    if not mismatch.failure:
        if max(hunt.visible(site), mismatch.effect.size) <= NEGLIGIBLE and not hunt.bench.tolerance:
            return None
        if not repeatable.repeats(runtime, site.model, site.samples, hunt.judge(site).baseline):
            raise UnsoundReferenceError(repeatable.why_not(runtime, site.model, site.samples[0]))
    fault = Fault(mismatch, hunt.optimizer, site, mismatch.nodes, tuple(blame_on(hunt, site)))
    with contextlib.suppress(UncheckedError):  # a smaller model is a convenience, and the fault stands without it
        fault = _reduced(hunt, fault, highest, thorough=thorough)
    if len(fault.case.model.index.working) <= _ALWAYS_REDUCED or not fault.nodes:
        fault = replace(fault, nodes=_rewritten(hunt, fault.case))
    if fault.culprits:
        return fault
    culprits = _guilty_entries(hunt, fault.case) or _new_operators(hunt, fault.case)
    return replace(fault, culprits=culprits, can_switch_off=False)


def _reduced(hunt: Hunt, fault: Fault, highest: Optimizer, *, thorough: bool) -> Fault:
    site, culprits = fault.case, fault.culprits
    error = hunt.visible(site)
    least = max(min(error / 2, _STRIKING), site.visible_error if error > site.visible_error else 0)
    logged = set(culprits).intersection(hunt.apply(site).fired)

    def holds(case: Case) -> bool:
        if logged and logged.isdisjoint(hunt.apply(case).fired):  # most pieces break the pattern
            return False
        return hunt.visible(case) > least and (not culprits or hunt.depends_on(culprits, case, least))

    if thorough or len(site.model.index.working) <= _ALWAYS_REDUCED:
        # `holds` looks at outputs alone, so the judge has the last word on each result.
        small = reduce(hunt.bench.runtime, site, _limited(holds, hunt.optimizer.patience))
        fault = replace(fault, case=small if small is site or hunt.shows(small) else site)
        if culprits:
            culprits = tuple(_with_successors(replace(hunt, optimizer=highest), fault.case, culprits))
            fault = replace(fault, culprits=culprits)
    if thorough and site.samples:
        case, real = disguise(fault.case, _limited(lambda other: holds(other) and hunt.shows(other), _DISGUISES))
        fault = replace(fault, case=case, real_values=tuple(real))
    return fault


def _limited(holds: Holds, tries: int) -> Holds:
    """A search ends where it stands once it has asked so often. A clock would make the result vary."""
    asked = count()
    return lambda case: next(asked) < tries and holds(case)


def blame_on(hunt: Hunt, case: Case) -> list[str]:
    def cures(steps: list[str]) -> bool:
        if hunt.shows(case, steps):
            return False
        # A wrong result that turns into a failure is not cured.
        return bool(hunt.mismatch.failure) or not any(mismatch.failure for mismatch in hunt.mismatches(case, steps))

    return blame(hunt.optimizer.suspects(hunt.apply(case)), cures)


def _with_successors(hunt: Hunt, case: Case, culprits: Sequence[str]) -> list[str]:
    """With one fusion off, another may take the same nodes and go wrong too, perhaps at a higher level."""

    def cures(steps: list[str]) -> bool:
        return not hunt.mismatches(case, steps)

    if cures(list(culprits)):
        return list(culprits)
    more = blame(hunt.optimizer.suspects(hunt.apply(case, culprits)), lambda steps: cures([*culprits, *steps]))
    found = blame([[*culprits, *more]], cures) if more else []
    return found if set(found) & set(culprits) else [*culprits, *more]


def _rewritten(hunt: Hunt, case: Case) -> frozenset[int]:
    """The nodes of a reduced case that the optimizer touched. The others are only there to let it."""
    nodes = [node for node in case.model.index.contents(case.model.index.working) if node.op_type != "Constant"]
    present = frozenset(tag for node in nodes if (tag := tags.of(node)) is not None)
    before, after = hunt.judge(case).baseline.graph, hunt.apply(case).graph
    if not (before and after):
        return present or tags.within(case.model.index.nodes)
    old, new = (
        {(tags.of(node), node.op_type, tuple(node.input)) for node in walk.all_nodes(graph.proto)}
        for graph in (before, after)
    )
    removed = present - {tag for tag, _, _ in new}
    return removed or present - {tag for tag, _, _ in old & new} or present


def _guilty_entries(hunt: Hunt, case: Case) -> tuple[str, ...]:
    """The entries of the user's own session options that the fault needs."""
    settings = hunt.choice.settings
    others = {str(setting): Choice(hunt.choice.without, settings - {setting}) for setting in settings}
    return tuple(entry for entry in sorted(others) if not replace(hunt, choice=others[entry]).shows(case))


def _new_operators(hunt: Hunt, case: Case) -> tuple[str, ...]:
    """Where no step can be switched off, the saved graph is the only witness."""
    after = hunt.apply(case).graph
    return tuple(sorted(after.operators - case.model.operators)) if after else ()
