import errno
import os
import stat
from pathlib import Path

import pytest

from espflock.errors import UserError
from espflock.files import refuse_inputs, replacing, write_whole


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_bytes(b"old")
    return tmp_path / "old"


def test_a_full_disk_leaves_the_old_file_and_nothing_else(old, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for path in (old, old.with_name("new")):
        with pytest.raises(UserError, match=r"No space left.*Free some space"):
            write_whole(path, b"new")
    assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], b"old")


def test_an_interruption_leaves_the_old_file_and_nothing_else(old):
    with pytest.raises(KeyboardInterrupt), replacing(old) as partial:
        partial.write_bytes(b"ne")
        raise KeyboardInterrupt
    assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], b"old")


def test_links_and_permissions_are_kept(old):
    old.chmod(0o640)
    (link := old.with_name("link")).symlink_to(old)
    write_whole(link, b"new")
    assert link.is_symlink() and old.read_bytes() == b"new" and stat.S_IMODE(old.stat().st_mode) == 0o640
    write_whole(old, b"secret", private=True)
    assert stat.S_IMODE(old.stat().st_mode) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_whole(pipe, b"page")
    assert os.read(reader, 9) == b"page" and pipe.is_fifo()
    os.close(reader)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_an_input_is_known_under_any_name(old, link):
    (folder := old.with_name("folder")).mkdir()
    link(alias := folder / "alias", old)
    for output, given in ((old, old), (alias, old), (old, alias), (old, folder), (alias, folder)):
        with pytest.raises(UserError, match="which this command reads"):
            refuse_inputs(output, [None, "a-known-name", given])
    (other := old.with_name("other")).write_bytes(b"old")
    refuse_inputs(other, [old, folder])
    refuse_inputs(folder / "new", [old, folder])
