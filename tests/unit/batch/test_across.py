"""What is said of a range of releases."""

from ortcheck.batch import across
from ortcheck.results import Result, RuntimeInfo, Verdict


def history(*verdicts):
    results = [Result("m", "", RuntimeInfo(f"1.{8 + n}"), Verdict(verdict)) for n, verdict in enumerate(verdicts)]
    return across.history(results, [])


def test_the_upgrade_comes_after_the_last_fault():
    assert history("fault", "pass", "fault", "pass", "pass") == (
        "m: fault on 1.8, pass on 1.9, fault on 1.10, pass on 1.11 to 1.12. "
        "Upgrade to 1.11, the first release from which the fault is gone."
    )


def test_an_unchecked_release_is_no_upgrade():
    assert history("pass", "fault", "unchecked").endswith("No later release that was tried is free of the fault.")
