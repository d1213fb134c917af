"""Takes one symptom through locate, blame and reduce."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.judge.difference import EPS
from ortcheck.judge.noise import MARGIN
from ortcheck.judge.symptom import Symptom
from ortcheck.optimizers.interface import Optimizer, Setting
from ortcheck.search.blame import blame
from ortcheck.search.disguise import disguise
from ortcheck.search.hunt import Case, Hunt
from ortcheck.search.locate import locate
from ortcheck.search.reduce import Holds, reduce

_ALWAYS_REDUCED = 16  # nodes
_DISGUISES = 30
_STRIKING = 0.05  # of the peak; a reproducer stays above it, or above half of what it began with


@dataclass(frozen=True)
class Fault:
    symptom: Symptom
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


def isolate(hunt: Hunt, model: Model, highest: Optimizer, *, thorough: bool = True) -> Fault | None:
    """None if the symptom moves no output, and does not show in any piece of the model that is run live either."""
    symptom = hunt.symptom
    whole = Case(model, (symptom.sample,) if symptom.sample else ())
    site = locate(hunt, whole)
    error = hunt.visible(site)
    if not symptom.failure and max(error, symptom.effect.size) <= MARGIN * EPS and not hunt.bench.tolerance:
        return None
    culprits = blame_on(hunt, site)
    least = max(min(error / 2, _STRIKING), site.plain if error > site.plain else 0)
    logged = set(culprits).intersection(hunt.apply(site).fired)

    def holds(case: Case) -> bool:
        if logged and logged.isdisjoint(hunt.apply(case).fired):  # most pieces break the pattern
            return False
        return hunt.visible(case) > least and (not culprits or hunt.depends_on(culprits, case, least))

    case, real, nodes = site, None, symptom.nodes
    if thorough or len(site.model.index.working) <= _ALWAYS_REDUCED:
        # `holds` looks at outputs alone, so the judge has the last word on each result.
        small = reduce(hunt.bench.runtime, site, _limited(holds, hunt.optimizer.patience))
        case = small if small is site or hunt.shows(small) else site
        if culprits:
            culprits = _with_successors(replace(hunt, optimizer=highest), case, culprits)
    if thorough and case.samples:
        case, names = disguise(case, _limited(lambda other: holds(other) and hunt.shows(other), _DISGUISES))
        real = tuple(names)
    if len(case.model.index.working) <= _ALWAYS_REDUCED or not nodes:
        nodes = _rewritten(hunt, case)
    fault = Fault(symptom, hunt.optimizer, case, nodes, tuple(culprits), real_values=real)
    return fault if culprits else replace(fault, culprits=_new_operators(hunt, case), can_switch_off=False)


def _limited(holds: Holds, tries: int) -> Holds:
    """A search ends where it stands once it has asked so often. A clock would make the result vary."""
    asked = count()
    return lambda case: next(asked) < tries and holds(case)


def blame_on(hunt: Hunt, case: Case) -> list[str]:
    def cures(steps: list[str]) -> bool:
        if hunt.shows(case, steps):
            return False
        # A wrong result that turns into a failure is not cured.
        return bool(hunt.symptom.failure) or not any(symptom.failure for symptom in hunt.symptoms(case, steps))

    return blame(hunt.optimizer.suspects(hunt.apply(case)), cures)


def _with_successors(hunt: Hunt, case: Case, culprits: Sequence[str]) -> list[str]:
    """With one fusion off, another may take the same nodes and go wrong too, perhaps at a higher level."""

    def cures(steps: list[str]) -> bool:
        return not hunt.symptoms(case, steps)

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


def _new_operators(hunt: Hunt, case: Case) -> tuple[str, ...]:
    """Where no step can be switched off, the saved graph is the only witness."""
    after = hunt.apply(case).graph
    return tuple(sorted(after.operators - case.model.operators)) if after else ()
