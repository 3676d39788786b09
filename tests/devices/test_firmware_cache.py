from unittest import mock

import pytest

from espflock.devices import firmware


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path))
    modules = mock.Mock(side_effect=lambda name: {"/__init__.mpy": name.encode(), "/archive.mpy": b"archive"})
    monkeypatch.setattr(firmware, "modules", modules)
    return modules


def in_a_new_process(architecture="x64"):
    return firmware.firmware_files.__wrapped__(architecture)


def test_each_architecture_is_compiled_once(compiler):
    first = [in_a_new_process(each) for each in ("x64", "rv32imc")]
    assert [in_a_new_process(each) for each in ("x64", "rv32imc")] == first
    assert first[0] != first[1]
    assert compiler.call_count == 2


def test_another_firmware_or_compiler_is_not_served_from_the_cache(compiler, monkeypatch, tmp_path):
    monkeypatch.setattr(firmware, "_CACHE_ENTRIES", 1)
    in_a_new_process()
    monkeypatch.setattr(firmware, "firmware_id", lambda: "other")
    in_a_new_process()
    (tmp_path / "mpy-cross").write_bytes(b"other")
    monkeypatch.setattr("mpy_cross.mpy_cross", str(tmp_path / "mpy-cross"))
    in_a_new_process()
    assert compiler.call_count == 3


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"x64", b"x86")]
)
def test_a_damaged_entry_is_made_again(compiler, tmp_path, damage):
    files = in_a_new_process()
    [entry] = (tmp_path / "cache" / "firmware").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert in_a_new_process() == in_a_new_process() == files
    assert compiler.call_count == 2


def test_a_cache_that_cannot_be_written_is_done_without(compiler, tmp_path):
    (tmp_path / "cache").write_text("in the way")
    assert in_a_new_process() == in_a_new_process()
