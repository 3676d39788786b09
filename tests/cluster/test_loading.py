import pytest

from espflock.cluster.loading import key_of, plan_transfer
from espflock.errors import UserError

BLOCK = 4096
OLD, NEW = bytes(40_000), b"\1" * 40_000


def keyed(*blobs):
    return {key_of(blob): blob for blob in blobs}


def test_a_file_that_is_there_is_not_sent():
    transfer = plan_transfer("b", keyed(OLD, NEW), BLOCK, 100 * BLOCK, {key_of(OLD): len(OLD), "aa": 9})
    assert (transfer.send, transfer.evict) == ({key_of(NEW): NEW}, [])


def test_only_unused_files_are_evicted_and_no_more_than_needed():
    stored = {key_of(OLD): len(OLD), "aa": 100, "bb": 30_000, "cc": 20_000}
    assert plan_transfer("b", keyed(OLD, NEW), BLOCK, 12 * BLOCK, stored).evict == ["bb"]
    assert plan_transfer("b", keyed(OLD, NEW), BLOCK, 15 * BLOCK, stored).evict == ["cc"]
    assert plan_transfer("b", keyed(OLD, NEW), BLOCK, 15 * BLOCK, stored, kept=["cc"]).evict == ["bb"]


def test_a_full_flash_is_refused():
    with pytest.raises(UserError, match=r"Board b is 41.0 kB short of flash"):
        plan_transfer("b", keyed(OLD, NEW), BLOCK, 8 * BLOCK, {key_of(OLD): len(OLD)})


def test_a_full_flash_that_has_every_file_serves():
    assert plan_transfer("b", keyed(OLD), BLOCK, 0, {key_of(OLD): len(OLD)}).send == {}


def test_a_file_that_has_begun_needs_room_only_for_its_rest():
    transfer = plan_transfer("b", keyed(NEW), BLOCK, 11 * BLOCK, {key_of(NEW) + ".part": 30_000})
    assert (transfer.evict, transfer.size) == ([], 10_000)
