"""Finds every fault of a series of optimizers: look, blame, switch the culprit off, and look again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from ortcheck.compare import evidence, trade_offs
from ortcheck.compare.difference import Difference
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.noise import NEGLIGIBLE
from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault, UnsoundReferenceError, blame_on, isolate
from ortcheck.isolate.hunt import Bench, Case, Hunt
from ortcheck.results import Kind
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants.interface import Choice, Optimizer, Setting
from ortcheck.variants.names import LOSSY

Sighting = tuple[Optimizer, Mismatch]
_MOST_ROUNDS = 12


@dataclass
class Investigation:
    bench: Bench
    optimizers: Sequence[Optimizer]
    """Each does what the one before it does, and more."""
    model: Model
    samples: Sequence[Sample]
    strict: bool = False
    is_serious: bool = True
    """If not, every fault is only a warning."""
    start: Choice = field(default_factory=Choice)
    progress: Callable[[str], None] = lambda _: None
    faults: list[Fault] = field(default_factory=list)
    unconfirmed: list[Mismatch] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    """Of each optimizer, as the user would run it."""
    first_look: list[Sighting] = field(default_factory=list)
    doubts: dict[Sample, str] = field(default_factory=dict)
    """The samples on which some run was neither right nor wrong, with the reason."""
    interruption: str | None = None
    """Why the search for faults could not go on to its end."""

    def run(self) -> "Investigation":
        self.outcomes, self.first_look = self._look(self.optimizers, self.start, self.samples)
        seen, choice, settled = self.first_look, self.start, list[Mismatch]()
        for _ in range(_MOST_ROUNDS):
            seen = [(o, s) for o, s in seen if not any(self._is_settled_by(old, s) for old in settled)]
            if not seen:
                return self
            optimizer, mismatch = min(seen, key=self._priority)
            self.progress(
                f"finding what goes wrong at {optimizer.level if optimizer.stage == 'session' else optimizer.stage}"
            )
            fault = None
            try:
                fault = self._explain(Hunt(self.bench, optimizer, choice, mismatch))
                if fault is None or not (fault.setting or fault.can_switch_off):
                    settled.append(mismatch)
                    self.unconfirmed += [mismatch] if fault is None else []
                else:
                    fault, choice, seen = self._switch_off(fault, choice, seen)
                if fault:
                    self._record(fault)
            except UnsoundReferenceError as error:
                seen = self._set_aside(mismatch, seen, str(error))
            except UncheckedError as error:
                self.interruption = str(error)
                if fault:
                    self.faults.append(fault)
                    return self
                break
        self.give_up(seen)
        return self

    def why_inconclusive(self) -> str | None:
        """Why it is no pass that no error was found."""
        if reason := self.interruption or evidence.decisive_doubt(self.doubts, [*self.samples, *self.doubts]):
            return reason
        judge = self.bench.judge(self.model, self.samples)
        return next(filter(None, map(judge.why_untested, self.outcomes)), None)

    def _set_aside(self, mismatch: Mismatch, seen: list[Sighting], reason: str) -> list[Sighting]:
        """What else was seen, without all that rests on the same unsound part of the reference."""
        alike = [other for _, other in seen if other.resembles(mismatch) and bool(other.nodes) == bool(mismatch.nodes)]
        self.doubts |= {other.sample: reason for other in alike if other.sample and other.effect.size > NEGLIGIBLE}
        self.first_look = [(o, s) for o, s in self.first_look if not any(s is other for other in alike)]
        return [(o, s) for o, s in seen if not any(s is other for other in alike)]

    def give_up(self, seen: Sequence[Sighting]) -> None:
        """What was seen is a fault even without an explanation."""
        for optimizer, mismatch in sorted(seen, key=self._priority)[:1]:
            case = Case(self.model, (mismatch.sample,) if mismatch.sample else ())
            is_error = self._is_error(mismatch)
            self._record(Fault(mismatch, optimizer, case, mismatch.nodes, can_switch_off=False, is_error=is_error))

    def baseline(self) -> Outcome:
        return self.bench.judge(self.model, self.samples).baseline

    @property
    def errors(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.is_error]

    @property
    def tolerated(self) -> Choice:
        """The settings that remove the trade-offs which are only warnings, so that those hide nothing."""
        warnings = (fault for fault in self.faults if fault.is_trade_off and not fault.is_error)
        return reduce(lambda choice, fault: _without(fault, choice), warnings, self.start)

    @property
    def cure(self) -> Choice:
        return reduce(lambda choice, fault: _without(fault, choice), self.errors, self.tolerated)

    @property
    def cure_of_all(self) -> Choice:
        """Of the warnings too."""
        return reduce(lambda choice, fault: _without(fault, choice), self.faults, self.start)

    def _apply(self, optimizers: Sequence[Optimizer], choice: Choice, samples: Sequence[Sample]) -> list[Outcome]:
        """The baseline, and the outcome of each optimizer."""
        judge = self.bench.judge(self.model, self.samples)
        # The highest goes first: it takes longest, and may stand in for others.
        highest, baseline, *others = self.bench.runtime.map(
            lambda optimizer: optimizer.apply(self.model, samples, choice) if optimizer else judge.baseline,
            [optimizers[-1], None, *optimizers[:-1]],
        )
        return [baseline, *others, highest]

    def _look(
        self, optimizers: Sequence[Optimizer], choice: Choice, samples: Sequence[Sample]
    ) -> tuple[list[Outcome], list[Sighting]]:
        _, *outcomes = self._apply(optimizers, choice, samples)
        judge = self.bench.judge(self.model, self.samples)
        found = zip(optimizers, judge.examine(outcomes), strict=True)
        for outcome in outcomes:
            self.doubts |= judge.doubts(outcome)
        return outcomes, [(optimizer, mismatch) for optimizer, mismatches in found for mismatch in mismatches]

    def _is_settled_by(self, old: Mismatch, new: Mismatch) -> bool:
        is_same = new.is_among([old]) if any(old is other for other in self.unconfirmed) else new.resembles(old)
        return is_same and new.is_edge >= old.is_edge

    def _priority(self, sighting: Sighting) -> tuple[bool, int, float]:
        """Ordinary samples, low levels and plain errors come first."""
        optimizer, mismatch = sighting
        return mismatch.is_edge, self.optimizers.index(optimizer), -min(mismatch.effect.size, 0.1)

    def _is_error(self, mismatch: Mismatch) -> bool:
        return self.strict or (self.is_serious and not mismatch.is_edge)

    def _explain(self, hunt: Hunt) -> Fault | None:
        mismatch, is_error = hunt.mismatch, self._is_error(hunt.mismatch)
        is_binding = self.strict or self.bench.tolerance is not None  # the user has said how much may be traded
        setting = next((s for s in hunt.optimizer.settings(self.model) if self._is_cured_by(hunt, s)), None)
        is_trade_off, far = False, None
        if setting and setting.is_precision:
            far = self._goes_too_far(hunt, hunt.choice.plus(settings=[setting]), trade_offs.is_gross)
            is_trade_off = not far
        fault = isolate(hunt, self.model, self.optimizers[-1], thorough=is_error and (is_binding or not is_trade_off))
        if fault is None:
            return None
        is_lossy = fault.culprits and LOSSY.issuperset(fault.culprits) and mismatch.kind == Kind.VALUES
        if is_lossy and not trade_offs.is_plain(mismatch.effect, Difference()) and not is_trade_off:
            far = self._goes_too_far(hunt, hunt.choice.plus(fault.culprits), trade_offs.is_plain)
            is_trade_off = not far
        if far:  # the report must show the sample that makes it a fault
            _, seen = self._look([hunt.optimizer], hunt.choice, [far])
            mismatch = next((other for _, other in seen if other.resembles(mismatch)), mismatch)
        is_error = is_error and (is_binding or not is_trade_off)
        return replace(fault, mismatch=mismatch, setting=setting, is_trade_off=is_trade_off, is_error=is_error)

    def _is_cured_by(self, hunt: Hunt, setting: Setting) -> bool:
        if setting in hunt.choice.settings or hunt.mismatch.kind != Kind.VALUES:
            return False
        samples = [sample for sample in self.samples if sample is hunt.mismatch.sample]
        _, seen = self._look([hunt.optimizer], hunt.choice.plus(settings=[setting]), samples)
        return not any(mismatch.resembles(hunt.mismatch) for _, mismatch in seen)

    def _goes_too_far(self, hunt: Hunt, precise: Choice, limit: trade_offs.Limit) -> Sample | None:
        outcomes = [hunt.optimizer.apply(self.model, self.samples, choice) for choice in (hunt.choice, precise)]
        return trade_offs.TradeOff(self.baseline(), *outcomes).goes_too_far(self.samples, limit)

    def _switch_off(self, fault: Fault, choice: Choice, seen: list[Sighting]) -> tuple[Fault, Choice, list[Sighting]]:
        """Look again without the fault. What went with it was the same fault at other sites."""
        mismatch = fault.mismatch
        # Once only edge samples are left, the others have nothing more to tell.
        troubled = {other.sample for _, other in seen}
        samples = [sample for sample in self.samples if not mismatch.is_edge or sample in troubled]
        left = self._look_again(_without(fault, choice), samples, seen)
        if not fault.setting and any(_is_same(mismatch, other) for _, other in left):
            # The small model had a cure that the whole one does not.
            whole = Case(self.model, (mismatch.sample,) if mismatch.sample else ())
            if culprits := blame_on(Hunt(self.bench, fault.optimizer, choice, mismatch), whole):
                fault = replace(fault, culprits=tuple(culprits))
                left = self._look_again(_without(fault, choice), samples, seen)
        gone = [s for o, s in seen if o is fault.optimizer and not any(s.resembles(other) for _, other in left)]
        elsewhere = [s.nodes for s in gone if s.nodes and not s.nodes & (fault.nodes | mismatch.nodes)]
        return replace(fault, nodes=fault.nodes.union(*elsewhere)), _without(fault, choice), left

    def _look_again(self, choice: Choice, samples: Sequence[Sample], earlier: Sequence[Sighting]) -> list[Sighting]:
        """The highest optimizer tells whether anything is left, unless a lower one showed what it did not."""
        at_top = [mismatch for optimizer, mismatch in earlier if optimizer is self.optimizers[-1]]
        is_witness = all(any(map(mismatch.resembles, at_top)) for _, mismatch in earlier)
        if is_witness and not self._look(self.optimizers[-1:], choice, samples)[1]:
            return []
        return self._look(self.optimizers, choice, samples)[1]

    def _record(self, fault: Fault) -> None:
        """A fault that shows only once another is switched off, or has the same culprits, belongs to that one."""
        hunt = Hunt(self.bench, fault.optimizer, self.start, fault.mismatch)
        for place, old in enumerate(self.faults):
            if (old.is_error, old.setting) != (fault.is_error, fault.setting):
                continue
            if old.culprits == fault.culprits or (old.nodes & fault.nodes and not hunt.shows(fault.case)):
                culprits = tuple(dict.fromkeys(old.culprits + (fault.culprits if fault.can_switch_off else ())))
                self.faults[place] = replace(old, culprits=culprits, nodes=old.nodes | fault.nodes)
                return
        self.faults.append(fault)


def _is_same(mismatch: Mismatch, other: Mismatch) -> bool:
    return other.sample is mismatch.sample and other.failure == mismatch.failure and other.resembles(mismatch)


def _without(fault: Fault, choice: Choice) -> Choice:
    if fault.setting:
        return choice.plus(settings=[fault.setting])
    return choice.plus(fault.culprits) if fault.can_switch_off else choice
