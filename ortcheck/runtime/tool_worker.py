"""Run one offline optimization tool in a worker process, using the same request loop as `worker.py`.

The script's second argument is the tool's `setup`, the Python code that imports it. Each tool gets its own process,
because different tools import top-level modules with the same names. This must run on Python 3.8.
"""

from __future__ import annotations

import os
import shutil
import sys
from typing import TYPE_CHECKING, Any, Iterator

if TYPE_CHECKING:
    from ortcheck.runtime import worker
else:
    import worker  # from this script's folder, because the interpreter under test may not have ortcheck

_setup_names: dict[str, Any] = {}


def convert(request: worker.Message) -> Iterator[worker.Message]:
    """Run the tool's script on the request's model, and yield one event with each step's change count and any failure.

    The script is exactly the code that the report offers to the user, so only `source` and `target` are in its scope.
    """
    source = request["scratch"] + ".in.onnx"
    shutil.copyfile(request["model"], source)  # a tool may write a file that is named after its input
    os.chdir(request["scratch"])  # a tool may also write or delete files in its working directory
    exec(request["site_counter"], _setup_names)
    sites = _setup_names.get("sites", {})
    try:
        exec(request["script"], {"source": source, "target": request["target"]})
    except Exception as error:
        yield {**worker.failure(error), "sites": sites}
    else:
        yield {"sites": sites}


def _describe() -> worker.Message:
    """Run the tool's setup code, and return the worker's start-up message, which lists the tool's steps."""
    exec(sys.argv[2], _setup_names)
    return {"steps": _setup_names.get("steps")}


if __name__ == "__main__":
    worker.serve(convert, _describe)
