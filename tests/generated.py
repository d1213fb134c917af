"""Runs the generator of samples on a model in ONNX text."""

from models import text, write

from ortcheck.config.settings import Settings, interpret
from ortcheck.graph.load import load
from ortcheck.inputs.generated.generator import Generator

INTEGERS = "int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64[1] first = {0}, int64[1] second = {1}"


def generator(ort, source, opset=18, **options):
    return Generator(load(write(text(source, opset)), ort.folder), ort, Settings(**interpret(options)))


def runs(ort, source, **options):
    """The inputs and outputs of the ordinary samples, all of which must run, at every size of the survey too."""
    inventor = generator(ort, source, **options)
    drawn = inventor.draw()
    assert drawn.failure is None
    assert [failure.summary for sample, failure in drawn.rejected.items() if sample.origin != "edge"] == []
    assert failing_sizes(inventor) == {}
    found = [{**sample.values, **outputs} for sample, outputs in drawn.accepted.items() if sample.origin != "edge"]
    assert len(found) == 12
    return found


def failing_sizes(inventor):
    """What the warning about sizes would list."""
    survey = inventor.survey()
    found = {axis: [n for n, s in by_size.items() if s in survey.rejected] for axis, by_size in survey.sizes.items()}
    return {axis: sizes for axis, sizes in found.items() if sizes}
