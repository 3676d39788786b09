import gc
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# What .ci/run cannot install. Once ESPFLOCK_TEST_DATA is set, a file that is missing there is a failure.
_SKIPS_IN_CI = ("needs ESPFLOCK_TEST_FULL", "needs ESPFLOCK_TEST_DATA", "needs a git checkout")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every command that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that was imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    """CI installs every tool, so there a test that lacks one has failed, however it was skipped."""
    if report.skipped and os.environ.get("ESPFLOCK_TEST_ALL_TOOLS") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in _SKIPS_IN_CI:
            report.outcome, report.longrepr = "failed", f"ESPFLOCK_TEST_ALL_TOOLS allows no skip: {reason}"
    return report


def missing(what):
    pytest.skip(f"needs {what}")


@pytest.fixture(scope="session")
def full_size():
    if not os.environ.get("ESPFLOCK_TEST_FULL"):
        pytest.skip("needs ESPFLOCK_TEST_FULL")


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path_factory):
    """A developer's key, known ports and measurements play no part. The cache is shared."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setattr("platformdirs.user_data_path", lambda _: folder)


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("ESPFLOCK_TEST_DATA")
    if not folder:
        pytest.skip("needs ESPFLOCK_TEST_DATA")
    return Path(folder)


@pytest.fixture(scope="session")
def stories260k(test_data):
    return test_data / "test-only" / "stories260K" / "stories260K.bin"


@pytest.fixture(scope="session")
def micropython64():
    from espflock.sim.interpreter import find_interpreter

    return find_interpreter().path


@pytest.fixture(scope="session")
def micropython32():
    return Path(os.environ.get("ESPFLOCK_MICROPYTHON32") or missing("ESPFLOCK_MICROPYTHON32"))


@pytest.fixture(scope="session", params=["micropython64", "micropython32"])
def micropython(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def micropythons(request, micropython64):
    """Both where there are both, for a test whose expected result is costly."""
    wanted = os.environ.get("ESPFLOCK_MICROPYTHON32") or os.environ.get("ESPFLOCK_TEST_ALL_TOOLS")
    return [micropython64, request.getfixturevalue("micropython32")] if wanted else [micropython64]


@pytest.fixture(scope="session")
def qemu():
    if not (shutil.which("qemu-xtensa") and shutil.which("qemu-riscv32")):
        missing("qemu-user")


@pytest.fixture
def weights_in_the_heap(monkeypatch):
    """Plans that generate leave no weights on flash, so that a small and quick model needs several boards."""
    from espflock.modes.pipeline_costs import Holding, PipelineCosts

    def hold(costs, offer, stages, usual=PipelineCosts._hold):
        return usual(costs, offer, stages) if costs.workload.training else Holding(*costs.needs(stages))

    monkeypatch.setattr(PipelineCosts, "_hold", hold)
