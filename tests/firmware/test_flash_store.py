"""Weights that stay on flash, on real filesystems in a partition that lies in memory."""

import pytest

from espflock.models.adapter import Adapter
from espflock.models.quantise import quantise
from espflock.models.reference import Reference
from espflock.models.store import ways_to_store
from tests.firmware.stage_runs import run, write_files
from tests.tiny import random_llama, tiny_shape

TOKENS = [99, 0, 37, 5, 64]
BOARD = """
import io, sys, vfs
SIZE = 72 * 4096
image = io.BytesIO(SIZE)
image.seek(SIZE - 1)
image.write(b"0")
class bdev:
    writes = shift = 0
    def readblocks(block, buffer, offset=0):
        image.seek(block * BLOCK + offset + bdev.shift * (offset > BLOCK))
        assert image.readinto(buffer) == len(buffer)
    def writeblocks(block, data, offset=0):
        bdev.writes += 1
        image.seek(block * BLOCK + offset)
        image.write(data)
    def ioctl(request, _):
        bdev.writes += request == 6
        return {4: (SIZE) // BLOCK, 5: BLOCK}.get(request, 0)
class flashbdev:
    bdev = bdev
sys.modules["flashbdev"] = flashbdev
KIND.mkfs(bdev)
board = KIND(bdev)
copies = [(open(path, "rb"), board.open("/" + path.split("/")[-1], "wb")) for path in sum(FILES, ()) if path]
while sum([target.write(source.read(3000)) for source, target in copies]):  # by turns, to scatter the blocks
    pass
for source, target in copies:
    target.close()
FILES = [[path and "/" + path.split("/")[-1] for path in pair] for pair in FILES]
for name in "limits linker loader locating flash embedding attention feedforward head".split():
    flock.borrow("flock.stages." + name)  # their names stay, and a board's capacity counts them

class Root:  # the firmware stays on the PC
    def __getattr__(self, name):
        return getattr(pc, name)
    def stat(self, path):
        return (board if path.count("/") == 1 else pc).stat(path)
    def open(self, path, mode):
        return (board if path.count("/") == 1 else pc).open(path, mode)
pc = vfs.VfsPosix()
vfs.umount("/")
vfs.mount(Root(), "/")
bdev.writes = 0

def used(held):
    global middle, head, worker
    middle = head = worker = None
    load(FILES, 4, 3, 1, True, bool, False, held)
    gc.collect()
    return gc.mem_alloc()
"""


@pytest.fixture(scope="module")
def model():
    """Its pieces are shorter and longer than a block, and some are the short last ones of their matrix."""
    return quantise(random_llama(tiny_shape(dim=40, hidden=300, heads=4, vocabulary=100, tied=False)))


def on_board(interpreter, folder, model, script, kind="VfsLfs2", block=4096):
    files = write_files(folder, model, Adapter.fresh(model, 2, 0))
    setup = f"import vfs\nFILES, KIND, BLOCK = {files}, vfs.{kind}, {block}\n"
    return run(interpreter, folder, setup + BOARD + script)


@pytest.mark.parametrize(("kind", "block"), [("VfsLfs2", 4096), ("VfsFat", 4096), ("VfsFat", 512)])
def test_weights_on_flash_give_the_same_bits_and_nothing_is_written(
    micropython, tmp_path, model, kind, block
):
    script = f"""
for held in ([0] * 6, [1, 0, 4, 11, 1, 0], [0, 99, 2, 1, 99, 3], [2] * 6):
    used(held)
    report([train({TOKENS}, 999) for _ in range(2)] + [bdev.writes])
"""
    reference = Reference(model, Adapter.fresh(model, 2, 0))
    losses = [sum(reference.train(TOKENS, 999)) for _ in range(2)]
    assert on_board(micropython, tmp_path, model, script, kind, block) == [[*losses, 0]] * 4


def test_they_free_the_heap_that_plans_count_on(micropython64, tmp_path, model):
    """Plans count objects at their size on 64 bits, both in the heap and as they leave it."""
    ways = list(ways_to_store(model.stages, False))[::5]
    script = f"report([used(held) for held in {[(), (), *(way.held for way in ways)]}])"
    [(_, whole, *found)] = on_board(micropython64, tmp_path, model, script)
    for used, (counted, on_flash, _) in zip(found, ways, strict=True):
        assert counted <= whole - used <= counted + 1000 + 0.04 * sum(on_flash)


def test_a_damaged_file_or_a_misplaced_read_is_refused(micropython32, tmp_path, model):
    damaged = model.stages[2].blob()[9000:9032]
    script = f"""
def refusal():
    try:
        used([0] * 6)
    except (OSError, ValueError) as error:
        return repr(error)
bdev.shift = 4
report(refusal())
bdev.shift = 0
image.seek(image.getvalue().index({damaged}))
image.write(b"damage")
report(refusal())
"""
    misplaced, refused = on_board(micropython32, tmp_path, model, script)
    assert "OSError('weights cannot stay on this filesystem'" in misplaced
    assert "ValueError('damaged or foreign stage'" in refused
