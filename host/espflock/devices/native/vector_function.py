"""Functions for the ESP32-S3 that may use its vector unit, eight elements at a time.

The unit never faults, and its emulators disagree at the edges. So all code for it keeps these rules:
- `vld` and `vst` run only under `aligned`. Any other address goes through `vectors` or `writing`.
- It reads only blocks of 16 bytes that hold some of a buffer.
- Nothing saturates, and no result depends on the bits that `vsr_32` shifts in.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from espflock.devices.native import pie
from espflock.devices.native import xtensa as xt
from espflock.devices.native.function import Operand, Test, Value
from espflock.devices.native.instructions import Register
from espflock.devices.native.xtensa_function import XtensaFunction

LANES = 8
BLOCK = 16  # Bytes.
QACC_BYTES = 64  # As `move_sums` lays it out: for each half, four sums of 5 bytes, and a gap.
A, B, C = range(3)  # The vector registers for values in hand. Each kernel names the other five.

_ONLY_READ = (pie.write_sar_byte, pie.srcmb)


class VectorFunction(XtensaFunction):
    def q(self, encoding: pie.Encoding, *operands: Operand) -> None:
        """A vector instruction, which stays where it is. Its address must be a variable, as it moves on."""
        values = [each for each in operands if isinstance(each, Value)]
        moved = values[0] if values and encoding not in _ONLY_READ else None
        assert not moved or moved.variable

        def encode(*registers: int) -> bytes:
            places = iter(registers[bool(moved) :])
            return encoding(*(next(places) if isinstance(each, Value) else each for each in operands))

        self.emit(encode, *values, result=moved)
        if moved:
            self.changed(moved)

    def aligned(self, *addresses: Value) -> contextlib.AbstractContextManager[None]:
        return self.when(Test(functools.reduce(operator.or_, addresses) & BLOCK - 1, "==", 0))

    def repeat(self, trips: Value) -> contextlib.AbstractContextManager[None]:
        return self.loop(lambda: Test(trips, "!=", 0), trips)

    @contextlib.contextmanager
    def blocks(self, left: Value) -> Iterator[None]:
        """A trip for each eight of so many elements. `left` becomes the number that remain."""
        with self.repeat(left >> 3):
            yield
        left.set(left & LANES - 1)

    def _reserve(self, size: int) -> int:
        """The offset of so many bytes in the frame."""
        offset = 8 + 4 * len(self._slots)
        self._slots |= {Register(): at for at in range(offset, offset + size, 4)}
        return offset

    @functools.cached_property
    def _word(self) -> int:
        return self._reserve(4)

    def room(self, size: int) -> Value:
        """A variable with the address of so many aligned bytes."""
        return self.variable(self._stack + self._reserve(size + BLOCK) + (BLOCK - 1) & -BLOCK)

    def broadcast(self, target: int, value: Operand, bits: int = 16) -> None:
        word = self._stack + self._word
        self.store("ptr32", word, 0, value)
        load = pie.vldbc_16 if bits == 16 else pie.vldbc_32
        self.emit(lambda address: load(target, address, 0), word)

    def words(self, source: int) -> Iterator[Value]:
        for lane in range(4):
            yield self.read(lambda target, lane: pie.read_lane(source, target, lane), lane)

    def load_wide(self, pointer: Value, first: int = A, second: int = B) -> None:
        """Eight int32 elements."""
        self.q(pie.vld, first, pointer, BLOCK)
        self.q(pie.vld, second, pointer, BLOCK)

    def store_wide(self, pointer: Value, first: int = A, second: int = B) -> None:
        self.q(pie.vst, first, pointer, BLOCK)
        self.q(pie.vst, second, pointer, BLOCK)

    def vectors(self, pointer: Value, count: int, rest: Value | int, aligned: bool) -> Iterator[int]:
        """Loads `count` vectors in a row, and gives the register of each: A or B. It may overwrite C.

        `pointer` moves on to the last of them, and then by `rest`.
        """
        if not aligned:  # The block of the last byte is not the next one, which may be another's.
            self.q(pie.usar, C, self.variable(pointer + (BLOCK * count - 1)), 0)

        def load(index: int) -> int:
            step = BLOCK if index + 1 < count else rest
            by_constant, by_register = (pie.vld, pie.vld_xp) if aligned else (pie.usar, pie.usar_xp)
            self.q(by_register if isinstance(step, Value) else by_constant, (A, B)[index % 2], pointer, step)
            return (A, B)[index % 2]

        current = load(0)
        for index in range(1, count + 1):
            following = load(index) if index < count else C
            if not aligned:
                self.q(pie.src_q, current, current, following)
            yield current
            current = following

    @contextlib.contextmanager
    def writing(self, pointer: Value, previous: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that stores vectors in a row, from any address, and overwrites C.

        Whole blocks are stored, so the first and the last get their other bytes back. The register
        `previous` holds what waits for the next block.
        """
        offset = self.variable(pointer & BLOCK - 1)
        block, back = self.variable(pointer - offset), self.variable(offset * -1 & BLOCK - 1)
        step = self.variable(offset + back)  # If aligned, nothing waits at first, so that store is repeated.

        def fetch(target: int) -> None:
            self.q(pie.usar, target, self.variable(block + offset), 0)
            self.q(pie.src_q, target, target, target)

        def write(source: int) -> None:
            self.q(pie.write_sar_byte, back)
            self.q(pie.src_q_qup, C, previous, source)
            self.q(pie.vst_xp, C, block, step)
            step.set(BLOCK)

        fetch(previous)
        yield write
        fetch(A)
        write(A)

    def shifter(self, amount: Value, mask: int, sign: int) -> Callable[..., None]:
        """Fills two registers. Gives a function that shifts words down by 1 to 31 bits, with their signs."""
        top = self.held(1) << self.held(31) - amount
        self.broadcast(mask, top + top - 1, bits=32)
        self.broadcast(sign, top * -1, bits=32)

        def shift(*registers: int) -> None:
            self.emit(xt.ssr, amount)
            for each in registers:
                self.q(pie.vsr_32, each, each)
                self.q(pie.andq, each, each, mask)
                self.q(pie.vadds_32, each, each, sign)  # All that lies above the sign becomes its opposite.
                self.q(pie.xorq, each, each, sign)

        return shift

    def clear(self, word: Value, left: Value) -> None:
        """Moves `word` past the words that it has cleared."""
        with self.aligned(word):
            self.q(pie.zero_q, A)
            with self.blocks(left):
                self.store_wide(word, A, A)

    def move_sums(self, parts: Sequence[pie.Encoding], room: Value, step: int = 0) -> None:
        """Stores or loads QACC, and moves `room` on by `step`."""
        for part, size in zip(parts, (BLOCK, BLOCK, BLOCK, BLOCK - QACC_BYTES + step), strict=True):
            self.q(part, room, size)

    def widen_sums(self, room: Value, lowest: int, ones: int) -> None:
        """Brings QACC's sums into A and B as int32. `lowest` has -32768 in each lane, and `ones` has 1.

        Only 16 bits can be taken from a sum, and only its highest. So those are then subtracted.
        """
        self.move_sums(pie.STORE_QACC, room)
        self.q(pie.srcmb, B, self.held(16), 0)
        self.move_sums(pie.LOAD_QACC, room)
        for factor in (ones, B, B):
            self.q(pie.vmulas, lowest, factor)
        self.q(pie.srcmb, A, self.held(0), 0)
        self.q(pie.xorq, A, A, lowest)
        self.q(pie.vzip_16, A, B)

    def small_weights(self, weights: Value, count: Value) -> contextlib.AbstractContextManager[None]:
        """Runs only if they fit a lane. A probability of exactly 1 is 32768, which does not."""
        highest, word = self.variable(0), self.variable(weights)
        with self.sweep(word, 4, count):
            self.limit(highest, self.load("ptr32", word), above=False)
        return self.when(Test(highest >> 15, "==", 0))
