"""This runtime's kernel for the operator is wrong, or refuses a valid node, at every level. The same operator,
written in plainer ones, is right.

    AveragePool<ceil_mode=1>(x)  ->  AveragePool(Pad(x)) / AveragePool(Pad(ones))

`lowerings/` has those forms. Each risky node is run beside its own, once for each distinct configuration.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from onnx import ModelProto, version_converter

from ortcheck.compare.metrics.difference import VISIBLE, worst_output
from ortcheck.graph import inline, tags, walk
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin, Stage
from ortcheck.rules import Evidence, Site
from ortcheck.rules.lowerings import FIRST_OPSET, NotCoveredError, Use, attributes_key, lowering_of, lowerings
from ortcheck.rules.lowerings._cross_check import Disagreement, Vote, disagreement_on
from ortcheck.rules.lowerings._operands import UseFinder
from ortcheck.runtime.trial import Failure, Sample

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 7, opset_import: ["": 13]>
example (float[N,2,T] x) => (float[N,2,S] y)
{
    y = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[4], strides=[4], pads=[1,1]>(x)
}
"""
_MIN_CHANGE = VISIBLE / 10

Details = dict[Hashable, Use]
"""Of a site: a use of its node for each set of attributes, as the calls of a function may differ in those."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """A wrong kernel is a fault of this model once an output moves, and certain once two voices are against it."""
    if model.operators.isdisjoint(lowerings()):
        return
    suspects = _suspects(model, evidence)
    if not suspects:
        return
    lowered = _lowered(model, [site for site, _ in suspects])
    was_expected, is_expected = (
        evidence.is_expected(one) if evidence.is_expected else None for one in (model, lowered)
    )
    if was_expected and not is_expected:  # the framework is with the kernel
        return
    witness = _witness(model, lowered, evidence)
    for site, disagreement in suspects:
        is_disputed = not evidence.disputed.isdisjoint(tags.labels(model.proto, site.nodes))
        is_confirmed = is_disputed or bool(is_expected and not was_expected)
        sample = disagreement.use.sample
        if witness:
            yield from _judged(site, disagreement, *witness, is_confirmed=is_confirmed, is_expected=bool(was_expected))
        elif sample and disagreement.vote is not Vote.REFUSED and not _loads(lowered, evidence):
            # The node cannot be rewritten, so its effect on the outputs is not known. It was seen to differ, though.
            site = replace(site, can_rewrite=False)
            yield from _judged(site, disagreement, sample, disagreement.difference.kind, is_confirmed=is_disputed)
        elif disagreement.use.is_generated and disagreement.vote is Vote.OUTVOTED and model.fixed_input_shapes is None:
            yield replace(site, is_certain=False, message=f"{_seen(disagreement)}, at a size that no sample reaches")


def rewrite(proto: ModelProto, site: Site) -> None:
    """Put the lowering in the node's place. A function that holds it is expanded first."""
    (tag,) = site.nodes
    details: Details = site.details
    inline.expand_calls_that_reach(proto, tag)
    if _needs_newer_opset(proto):
        with contextlib.suppress(RuntimeError, version_converter.ConvertError):
            proto.CopyFrom(version_converter.convert_version(proto, FIRST_OPSET))
    for body, position in tags.places(proto, tag):
        node = body.node[position]
        if use := details.get(attributes_key(node)):
            nodes = replace(use, node=node).lowering_nodes(walk.opset(proto))
            operands = list(node.input)
            del body.node[position]
            walk.insert(body, position, nodes)
            for name in operands:
                walk.drop_if_unread(proto, name)


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    (tag,) = site.nodes
    body, position = tags.locate(model.proto, tag)
    raised = f", at opset {FIRST_OPSET}" if _needs_newer_opset(model.proto) else ""
    return f"rewrote the {body.node[position].op_type} {site.label(model)} in plainer operators{raised}"


def _needs_newer_opset(proto: ModelProto) -> bool:
    """An old Resize means something else in the newer one, so a model that has any stays as it is."""
    is_resized = any(node.op_type in ("Resize", "Upsample") for node in walk.all_nodes(proto))
    return walk.opset(proto) < FIRST_OPSET and not is_resized


def _suspects(model: Model, evidence: Evidence) -> list[tuple[Site, Disagreement]]:
    """Return a site for each node that has a configuration on which the kernel and the lowering differ."""
    disagreements: dict[Hashable, Disagreement | None] = {}
    suspects: dict[int, tuple[Site, Disagreement]] = {}
    # One sample's operands at a time, so that those of the others are freed.
    for _, uses in groupby(UseFinder(model, evidence).uses(), key=lambda use: use.sample):
        examples: dict[Hashable, Use] = {}
        found: list[tuple[int, Hashable, Use]] = []
        for use in uses:
            with contextlib.suppress(NotCoveredError):
                key = _trial_key(use)
                if key not in disagreements:
                    examples.setdefault(key, use)
                if (tag := tags.of(use.node)) is not None:
                    found.append((tag, key, use))
        cross_checks = evidence.runtime.map(lambda use: disagreement_on(evidence.runtime, use), examples.values())
        disagreements |= zip(examples, cross_checks, strict=True)

        for tag, key, use in found:
            disagreement = disagreements[key]
            if disagreement and (disagreement.vote is not Vote.REFUSED or evidence.refused or not evidence.samples):
                site, strongest = suspects.setdefault(tag, (Site(frozenset([tag]), {}), disagreement))
                site.details.setdefault(attributes_key(use.node), use)
                suspects[tag] = site, min(strongest, disagreement, key=lambda one: one.vote.value)
    return list(suspects.values())


def _trial_key(use: Use) -> Hashable:
    """Nodes with one configuration share a trial. Each of the user's samples gets its own, as values matter too."""
    is_given = use.sample is not None and use.sample.origin is Origin.GIVEN
    return use.configuration, use.sample if is_given else None


def _lowered(model: Model, sites: Sequence[Site]) -> Model:
    proto = walk.copy(model.proto)
    for site in sites:
        rewrite(proto, site)
    return model.derive(proto)


def _loads(model: Model, evidence: Evidence) -> bool:
    return evidence.runtime.run(model, []).failure is None


def _witness(model: Model, lowered: Model, evidence: Evidence) -> tuple[Sample | None, Kind] | None:
    """The first sample on which the lowerings change the outputs or end a failure, and how. None stands for loading."""
    samples = [*evidence.refused, *evidence.given_first, *evidence.edge_samples]
    before, after = (evidence.runtime.run(one.source or one, samples) for one in (model, lowered))
    if before.failure:
        return None if after.failure else (None, before.failure.kind)
    for sample in after.accepted(samples):
        got = before.result(sample)
        if isinstance(got, Failure):
            return sample, got.kind
        _, difference = worst_output(after.outputs(sample) or {}, got)
        if difference.size > _MIN_CHANGE:
            return sample, difference.kind
    return None


def _judged(
    site: Site,
    disagreement: Disagreement,
    sample: Sample | None,
    kind: Kind,
    *,
    is_confirmed: bool,
    is_expected: bool = False,
) -> Iterator[Site]:
    """`is_expected` says that the model gives the outputs of `--expected` as it is, which settles any doubt."""
    if disagreement.vote is Vote.ON_A_TIE and not is_confirmed:
        return
    origin = sample.origin if sample else Origin.GIVEN
    is_unusual = origin is Origin.EDGE or (
        origin is Origin.ORDINARY and lowering_of(disagreement.use.node).is_unusual(disagreement.use)
    )
    has_majority = is_confirmed or disagreement.vote in (Vote.OUTVOTED, Vote.REFUSED)
    message = _seen(disagreement)
    if not has_majority:
        message += ". No third voice decides; --expected or a second release would"
    is_undecided = sample is not None and origin is Origin.GIVEN and not (has_majority or is_expected)
    is_certain = has_majority and not is_unusual
    yield replace(site, kind=kind, sample=sample, is_certain=is_certain, is_undecided=is_undecided, message=message)


def _seen(disagreement: Disagreement) -> str:
    operator = disagreement.use.node.op_type
    if disagreement.vote is Vote.REFUSED:
        return f"The {operator} kernel fails where the same in plainer operators runs"
    independents = "the same in plainer operators" + (" and numpy" if disagreement.vote is Vote.OUTVOTED else "")
    return f"The {operator} kernel's result {disagreement.difference}, against {independents}"
