"""Generate code that applies session options without ortcheck, in five languages."""

import json

from ortcheck.config.provider import WEBGPU, Provider
from ortcheck.config.session_file import SessionFile
from ortcheck.report.render.snippets import languages
from ortcheck.report.render.snippets.languages import DISABLE_KEY, disable_value
from ortcheck.results import CPU, RuntimeInfo

__all__ = ["DISABLE_KEY", "disable_value", "snippets"]

_FIRST_RELEASE_WITH_KEY = (1, 18)
_NEVER_RUN = ("C#", "Java")
_OTHER_LANGUAGES = {
    "C++": languages.cpp,
    "C#": languages.csharp,
    "Java": languages.java,
    "JavaScript": languages.javascript,
}


def snippets(session: SessionFile, model: str, library: str | None = None) -> dict[str, str]:
    """Return, for each language, the code that opens `model` with these options and custom operator `library`."""
    code = {"Python": languages.python(session.options, model, library)}
    for language, write in _OTHER_LANGUAGES.items():
        caveats = _on_the_provider(session.options.provider, language) + _on_the_release(session)
        if language in _NEVER_RUN or (language == "JavaScript" and session.options.provider.name == WEBGPU):
            caveats.append("This code follows ONNX Runtime's documentation, but ortcheck's tests have never run it.")
        code[language] = [f"// {caveat}" for caveat in caveats] + write(session.options, model, library)
    return {language: "\n".join(lines) + "\n" for language, lines in code.items()}


def _on_the_provider(provider: Provider, language: str) -> list[str]:
    """Return comment lines for the execution provider setup that the snippet does not do itself."""
    is_in_the_code = language == "JavaScript" and provider.name == WEBGPU
    if provider.name == CPU or (is_in_the_code and len(provider.options) == bool(provider.nodes_on_cpu)):
        return []
    options = f", with the options {json.dumps(provider.options)}" if provider.options else ""
    if is_in_the_code:
        return [f"The provider was checked{options.removeprefix(',')}; set those too."]
    caveats = [f"Also append the provider {json.dumps(provider.name)}{options}."]
    if provider.plugin:
        caveats.append("It is a plugin: register its library with the environment first, and append it by its device.")
    return caveats


def _on_the_release(session: SessionFile) -> list[str]:
    """Return comment lines if the release is too old to disable optimizers outside Python."""
    caveats = []
    release = RuntimeInfo(session.runtime or "").release
    if session.options.disabled and release and release < _FIRST_RELEASE_WITH_KEY:
        caveats.append(f"ONNX Runtime {release[0]}.{release[1]} is too old for {DISABLE_KEY} and ignores it.")
        caveats.append("Use 1.18 or later, or ship the fixed model.")
    return caveats
