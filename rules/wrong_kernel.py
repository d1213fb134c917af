"""Even with optimization disabled, ONNX Runtime's kernel for this operator refuses a valid node, or disagrees with the
same computation written with simpler operators. Rewriting the node with those operators avoids the kernel.

    AveragePool<ceil_mode=1>(x)  ->  AveragePool(Pad(x)) / AveragePool(Pad(ones))

Such a rewrite is called a lowering, and `lowerings/` holds them. Each node of a kind that kernels are known to get
wrong is run next to its lowering, once for each distinct configuration. A difference alone does not show which side is
wrong. That is decided by an independent implementation, by `--expected`, or by another ONNX Runtime release.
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
from ortcheck.rules.lowerings import (
    FIRST_OPSET,
    NodeWithInputs,
    NotCoveredError,
    attributes_key,
    lowering_of,
    lowerings,
)
from ortcheck.rules.lowerings._cross_check import Conclusion, Disagreement, disagreement_on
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
_MIN_CHANGE = VISIBLE / 10  # the relative change of a model output above which a wrong kernel affects the model

Details = dict[Hashable, NodeWithInputs]
"""The details of a site: one `NodeWithInputs` of its node for each set of attributes that it is called with."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each node whose kernel disagrees with the node's lowering in a way that matters to the model.

    A disagreement matters if replacing the suspect nodes with their lowerings changes an output or removes a failure. A
    site is certain only if the kernel fails, or if a second source agrees with the lowering.
    """
    if model.operators.isdisjoint(operator for _, operator in lowerings()):
        return
    suspects = _suspects(model, evidence)
    if not suspects:
        return
    lowered = _lowered(model, [site for site, _ in suspects])
    original_matches = lowered_matches = None
    if evidence.is_expected:
        original_matches = evidence.is_expected(model)
        lowered_matches = evidence.is_expected(lowered)
    if original_matches and not lowered_matches:  # the `--expected` outputs agree with the kernel
        return
    affected = _first_affected_sample(model, lowered, evidence)
    for site, disagreement in suspects:
        is_disputed = not evidence.disputed.isdisjoint(tags.labels(model.proto, site.nodes))
        is_confirmed = is_disputed or bool(lowered_matches and not original_matches)
        sample = disagreement.use.sample
        if affected:
            yield from _classified(
                site, disagreement, *affected, is_confirmed=is_confirmed, matches_expected=bool(original_matches)
            )
        elif sample and disagreement.conclusion is not Conclusion.REFUSED and not _loads(lowered, evidence):
            # The rewritten model does not load, so the effect on the outputs is unknown. The node is still reported,
            # because its own result differed on a sample.
            site = replace(site, can_rewrite=False)
            yield from _classified(site, disagreement, sample, disagreement.difference.kind, is_confirmed=is_disputed)
        elif (
            disagreement.use.is_generated
            and disagreement.conclusion is Conclusion.KERNEL_WRONG
            and model.fixed_input_shapes is None
        ):
            message = f"{_message(disagreement)}. This happens at an input size that none of the samples has"
            yield replace(site, is_certain=False, message=message)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Replace the site's node with its lowering, the same computation written with simpler operators.

    A function that contains the node is expanded first, and the model's opset is raised if the lowering needs that.
    """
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
    """Tell the user which node was rewritten with simpler operators, and whether the opset was raised."""
    (tag,) = site.nodes
    body, position = tags.locate(model.proto, tag)
    raised = f", and raised the opset to {FIRST_OPSET}" if _needs_newer_opset(model.proto) else ""
    return f"rewrote the {body.node[position].op_type} node {site.label(model)} with simpler operators{raised}"


def _needs_newer_opset(proto: ModelProto) -> bool:
    """Return True if the model's opset is too old for lowerings and can be raised safely.

    Resize and Upsample mean something different in the newer opset, so a model that has either keeps its opset.
    """
    is_resized = any(node.op_type in ("Resize", "Upsample") for node in walk.all_nodes(proto))
    return walk.opset(proto) < FIRST_OPSET and not is_resized


def _suspects(model: Model, evidence: Evidence) -> list[tuple[Site, Disagreement]]:
    """Return a site for each node whose kernel disagrees with its lowering, with the most conclusive disagreement."""
    disagreements: dict[Hashable, Disagreement | None] = {}
    suspects: dict[int, tuple[Site, Disagreement]] = {}
    # Handle one sample at a time, so that the operands of the other samples can be freed.
    for _, uses in groupby(UseFinder(model, evidence).uses(), key=lambda use: use.sample):
        examples: dict[Hashable, NodeWithInputs] = {}
        found: list[tuple[int, Hashable, NodeWithInputs]] = []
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
            if not disagreement:
                continue
            # A kernel's failure counts only if the model fails on a sample of the user's, or on every sample.
            if disagreement.conclusion is Conclusion.REFUSED and not evidence.refused and evidence.samples:
                continue
            site, strongest = suspects.setdefault(tag, (Site(frozenset([tag]), {}), disagreement))
            site.details.setdefault(attributes_key(use.node), use)
            suspects[tag] = site, min(strongest, disagreement, key=lambda one: one.conclusion.value)
    return list(suspects.values())


def _trial_key(use: NodeWithInputs) -> Hashable:
    """Return a key that is equal for node uses that can share one comparison of kernel and lowering.

    Nodes with the same configuration share a comparison. Each sample given by the user gets its own, because the values
    matter too.
    """
    is_given = use.sample is not None and use.sample.origin is Origin.GIVEN
    return use.configuration, use.sample if is_given else None


def _lowered(model: Model, sites: Sequence[Site]) -> Model:
    """Return a copy of the model with the node of each site replaced by its lowering."""
    proto = walk.copy(model.proto)
    for site in sites:
        rewrite(proto, site)
    return model.derive(proto)


def _loads(model: Model, evidence: Evidence) -> bool:
    return evidence.runtime.run(model, []).failure is None


def _first_affected_sample(model: Model, lowered: Model, evidence: Evidence) -> tuple[Sample | None, Kind] | None:
    """Return the first sample on which `lowered` changes an output or removes a failure, and the kind of symptom.

    The sample is None if `model` fails to load and `lowered` loads. The result is None if the lowerings have no effect.
    """
    samples = [*evidence.refused, *evidence.given_first, *evidence.edge_samples]
    before, after = (evidence.runtime.run(one.source or one, samples, dirty_memory=True) for one in (model, lowered))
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


def _classified(
    site: Site,
    disagreement: Disagreement,
    sample: Sample | None,
    kind: Kind,
    *,
    is_confirmed: bool,
    matches_expected: bool = False,
) -> Iterator[Site]:
    """Yield the site with its message and its certainty filled in, or nothing if only a rounding tie differs.

    `is_confirmed` is true if `--expected` or another release agrees with the lowering; a tie is then reported too.
    `matches_expected` is true if the unedited model gives the `--expected` outputs, so the result is not inconclusive.
    """
    if disagreement.conclusion is Conclusion.ON_A_TIE and not is_confirmed:
        return
    origin = sample.origin if sample else Origin.GIVEN
    if origin is Origin.ORDINARY:
        is_unusual = lowering_of(disagreement.use.node).is_unusual(disagreement.use)
    else:
        is_unusual = origin is Origin.EDGE
    kernel_is_wrong = is_confirmed or disagreement.conclusion in (Conclusion.KERNEL_WRONG, Conclusion.REFUSED)
    message = _message(disagreement)
    if not kernel_is_wrong:
        message += (
            ". No independent implementation confirms either result, so it is not known which is correct. "
            "To decide, compare with known-good outputs (--expected) or with a second ONNX Runtime release"
        )
    is_undecided = sample is not None and origin is Origin.GIVEN and not (kernel_is_wrong or matches_expected)
    is_certain = kernel_is_wrong and not is_unusual
    yield replace(site, kind=kind, sample=sample, is_certain=is_certain, is_undecided=is_undecided, message=message)


def _message(disagreement: Disagreement) -> str:
    """Describe a kernel's disagreement with its lowering for the user, without a final period."""
    operator = disagreement.use.node.op_type
    lowering = "the same computation written with simpler operators"
    if disagreement.conclusion is Conclusion.REFUSED:
        return f"The {operator} kernel fails, although {lowering} runs"
    message = f"The {operator} kernel's result {disagreement.difference}, compared with {lowering}"
    if disagreement.conclusion is Conclusion.KERNEL_WRONG:
        message += ". An independent numpy implementation agrees with the simpler operators"
    return message
