"""Reading and writing `session.json`."""

import json
from pathlib import Path

import pytest

from ortcheck.config import session_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_format_1_reads_however_it_was_saved(encoding):
    stored = (Path(__file__).parents[2] / "formats/1/session.json").read_text()
    Path("s.json").write_text(stored, encoding, newline="\r\n")
    session_file.read(Path("s.json")).write(Path("again.json"))
    assert json.loads(Path("again.json").read_text()) == json.loads(stored) | {
        "inter_op_threads": None,
        "execution_mode": "sequential",
        "enable_mem_pattern": True,
        "enable_cpu_mem_arena": True,
    }


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"schema": "1"}, "write the number 1"),
        ({"disabled_optimizer": []}, "did you mean 'disabled_optimizers'"),
        ({"disabled_optimizers": "GeluFusion"}, "a list of names"),
        ({"level": "extend"}, "did you mean 'extended'"),
        ({"execution_mode": "concurrent"}, "sequential"),
        ({"enable_mem_pattern": "false"}, "true or false"),
        ({"schema": 2}, "upgrade ortcheck"),
    ],
)
def test_what_the_runtime_would_ignore_is_refused(stored, cause):
    with pytest.raises(ValueError, match=cause):
        session_file.parse(stored)
