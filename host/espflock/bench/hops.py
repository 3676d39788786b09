"""The interpreter's instructions for a message's hop from one board to the next, counted by callgrind."""

import re
import tempfile
from pathlib import Path

from espflock.bench.callgrind import CallgrindError, run_counting
from espflock.bench.recording import BOARD_CODE
from espflock.devices.firmware import cross_compile
from espflock.devices.profiles import profile
from espflock.errors import UserError
from espflock.progress import Observer
from espflock.sim.interpreter import Interpreter, find_interpreter
from flockcore import messages

_VECTOR_BYTES = 130  # of stories260K
_HOPS = 200
_FREE = 0.2  # of the heap, once it holds weights
_CASES = {"token": (1, False), "chunk": (8, False), "chunk_in_a_long_frame": (8, True)}  # tokens, and PSRAM


def count_hops(observer: Observer) -> dict[str, object]:
    """For one end of a hop, by link and by case: a token, and a chunk of eight.

    A count holds delivery, wrapping or encryption, routing and a share of the acknowledgements. It leaves out
    the `turn` that a board makes anyway. By radio it includes `aes_block` for every 16 bytes, which a chip
    encrypts in hardware.
    """
    interpreter = find_interpreter()
    found: dict[str, object] = {"source": "virtual", "architecture": interpreter.architecture}
    for link in ("wires", "radio"):
        observer.phase(f"Counting hops: {link}")
        counts = {name: _count(interpreter, link, *case) for name, case in _CASES.items()}
        found[link] = {name: round((hop - turn) / 2) for name, (hop, turn, _) in counts.items()}
        found["turn"], found["aes_block"] = map(round, counts["token"][1:])
    return found


def _count(interpreter: Interpreter, link: str, tokens: int, roomy: bool) -> list[float]:
    """For a turn with a hop, a turn without, and a block through both of AES's passes."""
    # As many blocks and words as an S3's heap has, since allocating and collecting take time by those.
    heap = profile("esp32-s3").heap * interpreter.bits // 32
    arguments = (link, messages.BODY + tokens * _VECTOR_BYTES, roomy, round(_FREE * heap), _HOPS)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "lib").mkdir()
        (folder / "lib/hops.mpy").write_bytes(cross_compile(BOARD_CODE / "hops.py", interpreter.architecture))
        program = ["-X", f"heapsize={heap}", "-c", f"import flock, hops; hops.count{arguments}"]
        try:
            dumps = run_counting(interpreter, folder, program, 3)
        except CallgrindError as error:
            raise UserError(str(error)) from None
    return [int(re.findall(r"^summary: (\d+)", dump, re.MULTILINE)[0]) / _HOPS for dump in dumps]
