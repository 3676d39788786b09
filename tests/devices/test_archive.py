import itertools
import zlib

from espflock.devices.firmware import installed_form


def path_hash(path):
    return zlib.crc32(path.encode()).to_bytes(4, "little")[:3]


def test_a_place_that_spells_another_modules_hash_hides_no_module():
    """The board searches the whole index, so the end of one entry can pass for the start of another."""
    names = (f"/c{number}.mpy" for number in itertools.count())
    last = next(name for name in names if path_hash(name)[0] == path_hash("/b.mpy")[2])
    place = int.from_bytes(path_hash(last)[1:], "little")
    modules = {"/a.mpy": b"a" * (4 * place - 24), "/b.mpy": b"second", last: b"third"}
    archive = installed_form(modules | {"/__init__.mpy": b"", "/archive.mpy": b""})["/lib/flock/modules"]
    index = archive[2 : 2 + int.from_bytes(archive[:2], "little")]
    for path, module in modules.items():
        at = index.find(path_hash(path))
        assert archive.startswith(module, 4 * int.from_bytes(index[at + 3 : at + 5], "little"))
