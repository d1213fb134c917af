"""Session options as code."""

from models import TODAY

from ortcheck.config.session_file import SessionFile
from ortcheck.config.session_options import DEFAULTS
from ortcheck.report.render.snippets import snippets


def test_snippets_join_names_as_the_runtime_does_and_say_when_it_is_too_old():
    for runtime, is_too_old in ((TODAY, False), ("1.17.3", True)):
        found = snippets(SessionFile(DEFAULTS.without(["A", "B"]), runtime=runtime), "m.onnx")
        for language in ("C++", "C#", "Java", "JavaScript"):
            assert '"A;B"' in found[language]
            assert ("too old" in found[language]) == is_too_old
        assert "onnxruntime-node ignores `extra` before 1.21" in found["JavaScript"]
