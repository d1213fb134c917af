import pytest

from ortcheck.runtime import releases


@pytest.fixture(scope="session")
def runtime():
    """`runtime("1.23.2")` is an interpreter with that release, and fails the test if it cannot be installed.

    Faults are pinned to releases, so that no later release can mend them.
    """
    return releases.install
