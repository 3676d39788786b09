import platform
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from espflock.errors import UserError
from espflock.sim import interpreter
from espflock.sim.interpreter import find_interpreter, probe


@pytest.fixture
def bare_pc(monkeypatch, tmp_path, micropython64):
    monkeypatch.delenv("ESPFLOCK_MICROPYTHON", raising=False)
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def downloads(monkeypatch, micropython64):
    """Replaces conda-forge with a slow link to the interpreter that the tests use."""
    prefixes = []

    async def download(prefix, subdir):
        prefixes.append(prefix)
        (prefix / "bin").mkdir(parents=True)
        time.sleep(0.1)
        (prefix / "bin" / "micropython").symlink_to(micropython64)

    monkeypatch.setattr(interpreter, "_download", download)
    return prefixes


def test_the_64_bit_interpreter_is_recognised(micropython64):
    found = probe(micropython64)
    assert (found.architecture, found.bits) == ("x64", 64)


def test_the_environment_names_the_interpreter(monkeypatch, micropython32):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    found = find_interpreter()
    assert (found.path, found.architecture, found.bits) == (micropython32, "x86", 32)


@pytest.mark.parametrize("program", [sys.executable, "/no/such/micropython"])
def test_a_named_program_that_cannot_serve_is_refused(monkeypatch, program):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", program)
    with pytest.raises(UserError, match=r"cannot run virtual boards.*ESPFLOCK_MICROPYTHON.*--reference"):
        find_interpreter()


def test_a_suitable_one_on_the_path_needs_no_download(bare_pc, downloads, micropython64):
    (bare_pc / "micropython").symlink_to(micropython64)
    assert find_interpreter().path == bare_pc / "micropython"
    assert downloads == []


def test_an_unsuitable_one_on_the_path_is_passed_over(bare_pc, downloads):
    (bare_pc / "micropython").symlink_to(sys.executable)
    assert find_interpreter().path == downloads[0] / "bin" / "micropython"


def test_callers_at_the_same_moment_install_once(bare_pc, downloads):
    with ThreadPoolExecutor(3) as pool:
        found = set(pool.map(lambda _: find_interpreter(), range(3)))
    assert len(found) == len(downloads) == 1


def test_an_interrupted_install_is_done_again(bare_pc, downloads):
    find_interpreter()
    (downloads[0] / "complete").unlink()
    shutil.rmtree(downloads[0] / "bin")
    assert find_interpreter().bits == 64
    assert len(downloads) == 2


def test_a_failed_download_gives_the_cure(bare_pc, monkeypatch):
    async def download(prefix, subdir):
        raise ConnectionError("no route")

    monkeypatch.setattr(interpreter, "_download", download)
    with pytest.raises(UserError, match=r"no route\nCheck the network.*--reference"):
        find_interpreter()


@pytest.mark.parametrize(
    ("system", "machine", "cause"), [("Windows", "AMD64", "WSL"), ("Linux", "aarch64", "viper")]
)
def test_other_systems_are_told_why(bare_pc, monkeypatch, system, machine, cause):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with pytest.raises(UserError, match=f"{cause}.*--reference"):
        find_interpreter()


@pytest.mark.filterwarnings("error")
def test_the_download_uses_nothing_that_rattler_has_deprecated(bare_pc, monkeypatch, micropython64):
    asked = []

    async def solve(*_, platforms, **__):
        asked.extend(map(str, platforms))

    async def install(records, prefix, **_):
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin" / "micropython").symlink_to(micropython64)

    monkeypatch.setattr("rattler.solve", solve)
    monkeypatch.setattr("rattler.install", install)
    assert find_interpreter().bits == 64 and asked == ["linux-64", "noarch"]
