"""Code that applies session options without ortcheck, in five languages."""

import json

from ortcheck.config.session_file import SessionFile
from ortcheck.report.render.snippets import languages
from ortcheck.report.render.snippets.languages import DISABLE_KEY, disable_value
from ortcheck.results import CPU, RuntimeInfo

__all__ = ["DISABLE_KEY", "disable_value", "snippets"]

_FIRST_RELEASE_WITH_KEY = (1, 18)
_OTHER_LANGUAGES = {
    "C++": languages.cpp,
    "C#": languages.csharp,
    "Java": languages.java,
    "JavaScript": languages.javascript,
}


def snippets(session: SessionFile, model: str, library: str | None = None) -> dict[str, str]:
    """By language, the code that opens `model` with these options and a `library` of custom operators."""
    code = {"Python": languages.python(session.options, model, library)}
    comments = [f"// {caveat}" for caveat in _caveats(session)]
    for language, write in _OTHER_LANGUAGES.items():
        code[language] = comments + write(session.options, model, library)
    return {language: "\n".join(lines) + "\n" for language, lines in code.items()}


def _caveats(session: SessionFile) -> list[str]:
    """What the code does not do outside Python."""
    caveats = []
    provider = session.options.provider.name
    if provider != CPU:
        caveats.append(f"Also append the provider {json.dumps(provider)}.")
    release = RuntimeInfo(session.runtime or "").release
    if session.options.disabled and release and release < _FIRST_RELEASE_WITH_KEY:
        caveats.append(f"ONNX Runtime {release[0]}.{release[1]} is too old for {DISABLE_KEY} and ignores it.")
        caveats.append("Use 1.18 or later, or ship the fixed model.")
    return caveats
