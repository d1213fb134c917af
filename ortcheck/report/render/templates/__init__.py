"""Render the Jinja templates in this folder. Jinja2 is imported only when a file is written."""

from functools import cache
from typing import TYPE_CHECKING, Any

from ortcheck.report.render import coverage, machines, markdown, tools, tuning, words

if TYPE_CHECKING:
    from jinja2 import Environment


def html(name: str, **values: Any) -> str:
    """Render an HTML template. Every value is escaped, and control characters are spelled out."""
    return _environment(is_html=True).get_template(name).render(values)


def text(name: str, **values: Any) -> str:
    """Render a text template without escaping. Text from a model must go through `literal`, `code` or `block`."""
    return _environment(is_html=False).get_template(name).render(values)


@cache
def _environment(*, is_html: bool) -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("ortcheck.report.render"),
        autoescape=is_html,
        finalize=_printable if is_html else None,
        undefined=StrictUndefined,
        optimized=False,  # each is filled once or twice, so compiling is what costs
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        words=words, machines=machines, coverage_words=coverage, tool_words=tools, tuning_words=tuning
    )
    environment.filters.update(literal=ascii, printable=words.printable, code=markdown.code, block=markdown.block)
    return environment


def _printable(value: object) -> object:
    """Spell out control characters in plain strings. A macro's output is a `str` subclass, and is left alone."""
    return words.printable(value) if type(value) is str else value
