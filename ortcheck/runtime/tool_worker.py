"""Runs one offline tool for ortcheck, under the supervisor of `worker.py`. The second argument is the tool's `setup`.

Each tool has a process of its own, as some load top-level modules of the same names.
"""

from __future__ import annotations

import os
import shutil
import sys
from typing import TYPE_CHECKING, Any, Iterator

if TYPE_CHECKING:
    from ortcheck.runtime import worker
else:
    import worker  # a neighbour of this script; the interpreter under test has no ortcheck

_setup_names: dict[str, Any] = {}


def convert(request: worker.Message) -> Iterator[worker.Message]:
    """Run the very lines that the report offers to the user, with nothing else in their scope."""
    source = request["scratch"] + ".in.onnx"
    shutil.copyfile(request["model"], source)  # a tool may write a file that is named after its input
    os.chdir(request["scratch"])  # and may write or delete files in its working directory
    exec(request["site_counter"], _setup_names)
    sites = _setup_names.get("sites", {})
    try:
        exec(request["script"], {"source": source, "target": request["target"]})
    except Exception as error:
        yield {**worker.failure(error), "sites": sites}
    else:
        yield {"sites": sites}


def _describe() -> worker.Message:
    exec(sys.argv[2], _setup_names)
    return {"steps": _setup_names.get("steps")}


if __name__ == "__main__":
    worker.serve(convert, _describe)
