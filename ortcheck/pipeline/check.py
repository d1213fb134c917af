"""One check, from top to bottom."""

from ortcheck.diagnose.defects import diagnose
from ortcheck.errors import UncheckedError
from ortcheck.pipeline.float16 import check_float16
from ortcheck.pipeline.fusions import check_fusions
from ortcheck.pipeline.levels import check_levels, notes_on_options
from ortcheck.pipeline.own_files import repair_defects
from ortcheck.pipeline.samples import run_unoptimized
from ortcheck.pipeline.task import Task
from ortcheck.pipeline.tools import check_tool, start_tools
from ortcheck.report.checked import Checked, Float16Check
from ortcheck.report.result import build_result
from ortcheck.results import Result


def check(task: Task) -> Result:
    """Run every step, and then write the report's files to the task's folder."""
    return build_result(run_steps(task), task.folder)


def run_steps(task: Task) -> Checked:
    """Do all that takes trials, and return it as data."""
    tools = start_tools(task)  # their imports take seconds, which the levels can use
    notes = task.sampling.given.notes + notes_on_options(task)
    try:
        samples = run_unoptimized(task)
        diagnosis = diagnose(task.sampling)
    except UncheckedError as error:
        return Checked(task.subject, notes, stopped=error)

    defect_fix = None
    if diagnosis.edits and not task.settings.no_fix:
        defect_fix = repair_defects(task, diagnosis.edits)
        if defect_fix is None:
            notes.append("A rule's edit was tried, but the model did not pass with it; export it again.")
    if diagnosis.is_broken and not samples.accepted:
        return Checked(task.subject, notes, diagnosis, defect_fix)

    levels = check_levels(task, may_repair=not diagnosis.is_broken)
    stages = [levels]
    float16 = Float16Check()
    if levels.search:  # without it there is no sound reference for a tool either
        stages += [check_tool(task, tool, levels.search) for tool in tools if not tool.lowers_precision]
        if any(tool.lowers_precision for tool in tools):
            float16 = check_float16(task, levels.search)
    fusions = check_fusions(task, stages, may_repair=not diagnosis.is_broken)
    return Checked(task.subject, notes, diagnosis, defect_fix, stages, fusions, float16)
