"""One check, from top to bottom."""

from dataclasses import replace

from ortcheck.errors import UncheckedError
from ortcheck.pipeline.as_shipped import hold_expected
from ortcheck.pipeline.float16 import check_float16
from ortcheck.pipeline.fusions import check_fusions
from ortcheck.pipeline.levels import check_levels, notes_on_options
from ortcheck.pipeline.own_files import repair_defects
from ortcheck.pipeline.reference import check_reference, open_reference
from ortcheck.pipeline.samples import diagnose_beside_levels, run_unoptimized
from ortcheck.pipeline.task import Task
from ortcheck.pipeline.tools import Tries, check_tool, start_tools, tried_meanwhile
from ortcheck.reference.interface import Bridge
from ortcheck.repair.edits import edited
from ortcheck.report.checked import Checked
from ortcheck.report.result import build_result
from ortcheck.results import Result
from ortcheck.variants.tool import Tool


def check(task: Task) -> Result:
    """Run every step, and then write the report's files to the task's folder."""
    return build_result(run_steps(task), task.folder)


def run_steps(task: Task) -> Checked:
    """Do all that takes trials, and return it as data."""
    tools = start_tools(task)  # their imports take seconds, which the levels can use
    original = open_reference(task)
    notes = task.sampling.given.notes + notes_on_options(task)
    try:
        run_unoptimized(task)
    except UncheckedError as error:
        return Checked(task.subject, notes, stopped=error)
    with tried_meanwhile(task, tools) as tries:
        return _steps_on_samples(task, tools, tries, original, notes)


def _steps_on_samples(
    task: Task, tools: list[type[Tool]], tries: Tries, original: Bridge | None, notes: list[str]
) -> Checked:
    try:
        diagnosis = diagnose_beside_levels(task)
        expected = hold_expected(task)
    except UncheckedError as error:
        return Checked(task.subject, notes, stopped=error)

    reference = check_reference(task, original)
    checked = Checked(task.subject, notes, diagnosis, reference=reference, expected=expected)
    if reference.errors:  # its fixed model is then the only one, and nothing is tried unasked on a wrong file
        tools = tools if task.settings.tool else []
    elif diagnosis.edits and not task.settings.no_fix:
        checked = replace(checked, defect_fix=repair_defects(task, diagnosis.edits))
        if checked.defect_fix is None:
            notes.append("A rule's edit was tried, but the model did not pass with it; export it again.")
    if diagnosis.is_broken and not task.sampling.drawn.accepted:
        return checked

    if mending := diagnosis.edits_of_wrong_results:  # or an optimizer would get the blame for a kernel
        task, tries = task.on(edited(task.subject.model, mending)), {}
    may_repair = not (diagnosis.is_broken or reference.errors)
    is_within_limits = not (expected.only_as_shipped or reference.held.only_as_shipped)
    levels = check_levels(task, may_repair=may_repair, allows_trade_offs=is_within_limits)
    stages = [levels]
    if levels.search:  # without it there is no sound reference for a tool either
        stages += [check_tool(task, tool, levels.search, tries) for tool in tools if not tool.lowers_precision]
        if any(tool.lowers_precision for tool in tools):
            checked = replace(checked, float16=check_float16(task, levels.search))
    if mending:  # the fusions would be counted in another model than the user's
        return replace(checked, stages=stages)
    return replace(checked, stages=stages, fusions=check_fusions(task, stages, may_repair=may_repair))
