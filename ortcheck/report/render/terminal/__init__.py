"""The terminal output of the commands. A report fits one screen, with the verdict first."""

from ortcheck.report.render.terminal.report import lines
from ortcheck.report.render.terminal.screen import show
from ortcheck.report.render.terminal.tune import tuning
from ortcheck.report.render.terminal.view import viewing

__all__ = ["lines", "show", "tuning", "viewing"]
