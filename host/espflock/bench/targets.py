"""For each architecture: its QEMU, and the few routines that stand in for MicroPython around a kernel."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from espflock.devices.native import rv32 as rv
from espflock.devices.native import xtensa as xt

_STDOUT = 1


def _skip(branch: Callable[[int], bytes], *steps: bytes) -> bytes:
    body = b"".join(steps)
    return branch(len(branch(0)) + len(body)) + body


class Target(Protocol):
    qemu: tuple[str, ...]
    elf_machine: int

    def call(self, function: int, arguments: tuple[int, int, int, int], result: int) -> bytes:
        """Calls the address `function`, and stores what it returns at the address `result`."""

    def write(self, address: int, size: int) -> bytes:
        """Copies memory to standard output."""

    def exit(self, status: int) -> bytes: ...

    def identity(self) -> bytes:
        """A function that returns its first argument."""

    def floor_divide(self, on_zero: bytes) -> bytes:
        """`mp_small_int_floor_divide`: where the signs differ, it moves the dividend, which may wrap."""

    def modulo(self, on_zero: bytes) -> bytes:
        """`mp_small_int_modulo`: the result has the divisor's sign."""


class Xtensa:
    # Like the ESP32's core, dc233c has register windows and MAC16, and traps unaligned accesses.
    qemu: tuple[str, ...] = ("qemu-xtensa", "-cpu", "dc233c")
    elf_machine = 94

    def call(self, function: int, arguments: tuple[int, int, int, int], result: int) -> bytes:
        return (
            b"".join(map(xt.load_constant, (xt.A10, xt.A11, xt.A12, xt.A13, xt.A8), (*arguments, function)))
            + xt.callx8(xt.A8)
            + xt.load_constant(xt.A8, result)
            + xt.s32i(xt.A10, xt.A8, 0)
        )

    def write(self, address: int, size: int) -> bytes:
        return self._system_call(13, _STDOUT, address, size)

    def exit(self, status: int) -> bytes:
        return self._system_call(118, status)

    def identity(self) -> bytes:
        return xt.entry(xt.A1, 32) + xt.retw()

    def floor_divide(self, on_zero: bytes) -> bytes:
        return self._division(
            on_zero,
            xt.xor(xt.A4, xt.A2, xt.A3),
            _skip(
                partial(xt.bgez, xt.A4),
                xt.sub(xt.A2, xt.A2, xt.A3),
                xt.addi(xt.A2, xt.A2, -1),
                _skip(partial(xt.bltz, xt.A3), xt.addi(xt.A2, xt.A2, 2)),
            ),
            xt.quos(xt.A2, xt.A2, xt.A3),
        )

    def modulo(self, on_zero: bytes) -> bytes:
        return self._division(
            on_zero,
            xt.rems(xt.A2, xt.A2, xt.A3),
            _skip(
                partial(xt.beqz, xt.A2),
                xt.xor(xt.A4, xt.A2, xt.A3),
                _skip(partial(xt.bgez, xt.A4), xt.add(xt.A2, xt.A2, xt.A3)),
            ),
        )

    def _division(self, on_zero: bytes, *steps: bytes) -> bytes:
        body = b"".join(steps) + xt.retw()
        return xt.entry(xt.A1, 32) + xt.beqz(xt.A3, xt.SIZE + len(body)) + body + on_zero

    def _system_call(self, *number_and_arguments: int) -> bytes:
        registers = (xt.A2, xt.A6, xt.A3, xt.A4)
        return b"".join(map(xt.load_constant, registers, number_and_arguments)) + xt.syscall()


class RV32:
    qemu: tuple[str, ...] = ("qemu-riscv32",)
    elf_machine = 243

    def call(self, function: int, arguments: tuple[int, int, int, int], result: int) -> bytes:
        return (
            b"".join(map(rv.load_constant, (rv.A0, rv.A1, rv.A2, rv.A3, rv.T0), (*arguments, function)))
            + rv.jalr(rv.RA, rv.T0)
            + rv.load_constant(rv.T0, result)
            + rv.sw(rv.A0, rv.T0, 0)
        )

    def write(self, address: int, size: int) -> bytes:
        return self._system_call(64, _STDOUT, address, size)

    def exit(self, status: int) -> bytes:
        return self._system_call(93, status)

    def identity(self) -> bytes:
        return rv.ret()

    def floor_divide(self, on_zero: bytes) -> bytes:
        return self._division(
            on_zero,
            rv.xor(rv.T0, rv.A0, rv.A1),
            _skip(
                partial(rv.bge, rv.T0, rv.ZERO),
                rv.sub(rv.A0, rv.A0, rv.A1),
                rv.addi(rv.A0, rv.A0, -1),
                _skip(partial(rv.blt, rv.A1, rv.ZERO), rv.addi(rv.A0, rv.A0, 2)),
            ),
            rv.div(rv.A0, rv.A0, rv.A1),
        )

    def modulo(self, on_zero: bytes) -> bytes:
        return self._division(
            on_zero,
            rv.rem(rv.A0, rv.A0, rv.A1),
            _skip(
                partial(rv.beq, rv.A0, rv.ZERO),
                rv.xor(rv.T0, rv.A0, rv.A1),
                _skip(partial(rv.bge, rv.T0, rv.ZERO), rv.add(rv.A0, rv.A0, rv.A1)),
            ),
        )

    def _division(self, on_zero: bytes, *steps: bytes) -> bytes:
        body = b"".join(steps) + rv.ret()
        return rv.beq(rv.A1, rv.ZERO, rv.SIZE + len(body)) + body + on_zero

    def _system_call(self, *number_and_arguments: int) -> bytes:
        registers = (rv.A7, rv.A0, rv.A1, rv.A2)
        return b"".join(map(rv.load_constant, registers, number_and_arguments)) + rv.ecall()


TARGETS: dict[str, Target] = {"xtensawin": Xtensa(), "rv32imc": RV32()}
