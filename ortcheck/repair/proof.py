"""Runs a fix as the user will, before it is offered. A proof is one more comparison with the original."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ortcheck.compare import trade_offs
from ortcheck.compare.comparison import Comparison, Judgement, mismatches_of
from ortcheck.compare.judge import compare_all
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import tags
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Level
from ortcheck.variants import session
from ortcheck.variants.variant import Variant

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Proof:
    """How a fix compared with the original."""

    judgement: Judgement
    """Of the fix as it is to be run."""
    mismatches: list[Mismatch]
    """At any level that was tried."""
    is_conclusive: bool
    unoptimized: Model
    """The fix's graph before any fusion, with what the edits added."""

    @property
    def holds(self) -> bool:
        """Only then is a fix offered."""
        return self.is_conclusive and not self.mismatches

    @property
    def fix(self) -> Variant:
        """The model and options that were proved."""
        return self.judgement.comparison.candidate


def prove(comparison: Comparison, fixes: Sequence[Variant], harmless: Sequence[Mismatch] = ()) -> Proof:
    """`fixes` are one fix at one or more levels, the lowest first. They replace the candidate."""
    reference = comparison.run_reference()
    judgements = compare_all(comparison.with_samples(reference.accepted(comparison.samples)).against_each(fixes))
    found = mismatches_of(judgements)
    model = fixes[0].model
    unoptimized = reference if model is comparison.reference.model else judgements[0].candidate
    proof = Proof(
        judgements[-1],
        mismatches=[mismatch for mismatch in found if not mismatch.is_among(harmless)],
        is_conclusive=not any(judgement.why_inconclusive for judgement in judgements),
        unoptimized=unoptimized.graph or model,
    )
    logger.debug("the proof of %s of %s %s", fixes[-1], model, "holds" if proof.holds else "fails")
    return proof


def prove_file(
    comparison: Comparison,
    path: Path,
    shipped: SessionOptions,
    precise: SessionOptions,
    harmless: Sequence[Mismatch] = (),
) -> Proof:
    """The file is read back, and must be right at every level with the `precise` options, which have no trade-off.

    With the `shipped` ones, mostly the defaults, it must then run, and its trade-offs must stay trade-offs.
    """
    runtime = comparison.runtime
    fixed = load(path, runtime.folder)
    levels = session.levels(runtime, fixed, like=precise)
    proof = prove(comparison, list(dict.fromkeys([levels[0].at(Level.DISABLE), *levels])), harmless)
    if proof.holds and not proof.fix.is_on_cpu:
        proof = _also_on_cpu(comparison, proof, levels)
    as_shipped = session.levels(runtime, fixed, like=shipped)[-1]
    if not proof.holds or as_shipped == levels[-1]:
        return proof
    lossy = prove(comparison, [as_shipped], harmless)
    return replace(lossy, mismatches=_beyond_trade_offs(lossy, proof), unoptimized=proof.unoptimized)


def _also_on_cpu(comparison: Comparison, proof: Proof, levels: Sequence[Variant]) -> Proof:
    """A fix for a provider must add no fault on the CPU. What the CPU's optimizers do to the original is another's."""
    fixes = [level.with_provider(Provider()) for level in levels]
    on_cpu = prove(comparison, fixes)
    new = on_cpu.mismatches
    if new:
        original = comparison.reference.model
        known = prove(comparison, [fix.on(original) for fix in fixes]).mismatches
        new = [found for found in new if not any(old.level is found.level and old.resembles(found) for old in known)]
    return replace(proof, mismatches=new, is_conclusive=on_cpu.is_conclusive)


def has_same_interface(original: Model, fixed: Model) -> bool:
    """Inputs and outputs with their types and dynamic axes, and the metadata."""
    old, new = original.proto, fixed.proto
    has_same_ends = old.graph.input == new.graph.input and old.graph.output == new.graph.output
    return bool(has_same_ends and old.metadata_props == new.metadata_props)


def _beyond_trade_offs(lossy: Proof, precise: Proof) -> list[Mismatch]:
    """The mismatches of a fix under its shipped options, unless they are all trade-offs that stay within bounds."""
    comparison = lossy.judgement.comparison
    if faults := [found for found in lossy.mismatches if not _may_be_traded(found, comparison.reference.model)]:
        return faults
    trade_off = trade_offs.TradeOff(lossy.judgement.reference, lossy.judgement.candidate, precise.judgement.candidate)
    return lossy.mismatches if trade_off.goes_too_far(comparison.samples, trade_offs.is_gross) else []


def _may_be_traded(mismatch: Mismatch, model: Model) -> bool:
    """Every trade-off is in the values of quantized arithmetic."""
    if mismatch.kind is not Kind.VALUES:
        return False
    operators = tags.operators(model.proto, mismatch.nodes)
    return not operators or not operators.isdisjoint(session.QUANTIZED_OPERATORS)
