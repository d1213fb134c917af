from pathlib import Path

import numpy as np
import pytest
from models import LOSSY, LOSSY_CONSTANTS, text, write
from toys import TWO_FAULTS, loaded

from ortcheck.checks.equivalence import same_results
from ortcheck.checks.result import Remedy
from ortcheck.checks.task import Task
from ortcheck.config.settings import Settings
from ortcheck.pipeline.fix import prove_remedy


@pytest.mark.parametrize(
    ("old", "new", "rejection_reason"),
    [
        ("Exp(", "Exp(", None),
        ("Exp(", "Abs(", "y differs (max error"),
        ("[N,4] x", "[3,4] x", "declared shape of x"),
        ("[tanh] a = Tanh(x)", "t = Tanh(x) two = Constant<value=int64[2] {2, 4}>() a = Reshape(t, two)", "Reshape"),
    ],
)
def test_a_proof_holds_the_written_file_against_the_original(ort, old, new, rejection_reason):
    task = Task.open(write(TWO_FAULTS), ort, Settings(samples=2), Path("out"))
    proof = prove_remedy(task, Remedy(loaded(ort, TWO_FAULTS.replace(old, new)), requirement=same_results(task)))
    assert proof.draft.task.model.source == proof.draft.path
    assert (
        (proof.rejection_reason, proof.new_samples) == (None, 4)
        if rejection_reason is None
        else rejection_reason in proof.rejection_reason
    )


@pytest.mark.parametrize(("outlier", "holds"), [(1, True), (1e4, False)])
def test_a_fix_is_run_with_the_trade_offs_that_it_ships_with(ort, outlier, holds):
    x = np.random.default_rng(0).standard_normal((64, 32), "f4")
    x[:, 0] = outlier
    np.savez("in.npz", x=x)
    path = write(text(f"g (float[N,32] x) => (float[N,8] m) <{LOSSY_CONSTANTS}> {{ {LOSSY} }}"))
    task = Task.open(path, ort, Settings(inputs=(Path("in.npz"),)), Path("out"))
    assert (prove_remedy(task, Remedy(task.model, requirement=same_results(task))).rejection_reason is None) == holds
