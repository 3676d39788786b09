"""Strikes boards with the mishaps of `--faults` as their tokens get done."""

import asyncio
import functools
import itertools
import random
from collections import deque
from collections.abc import Sequence

from espflock.sim.chip import Chip
from espflock.sim.console import Record
from espflock.sim.faults import Faults, Mishap
from espflock.sim.timeline import Clock

_CUT_AFTER_BYTES = (300, 600)  # past the entry that opens a file, and within the smallest adapter


class Mishaps:
    def __init__(self, faults: Faults, chips: Sequence[Chip], clock: Clock) -> None:
        self._chips, self._clock = chips, clock
        self._rng = random.Random(faults.seed)
        self._due = deque(sorted(faults.mishaps, key=lambda mishap: mishap.tokens))
        self._done: set[bytes] = set()  # a token that is done again has the same mark
        self._lasting: list[Mishap] = []
        self._cuts: dict[Chip, deque[Mishap]] = {chip: deque() for chip in chips}
        self._dead: set[Chip] = set()
        self.struck: list[tuple[str, float]] = []  # each one's text, and the boards' time
        for chip in chips:
            chip.on_record[Record.TOKEN] = functools.partial(self._token_done, chip)
            chip.on_power_cut = self._power_was_cut
            chip.registers.counting = bool(self._due)

    def _token_done(self, chip: Chip, mark: bytes) -> None:
        """The board waits for this, so that not even a quick one runs past a mishap."""
        self._done.add(mark)
        asyncio.get_running_loop().call_soon(self._go_on, chip)

    def _go_on(self, chip: Chip) -> None:
        self.strike_due()
        chip.registers.held = 0

    def strike_due(self) -> None:
        while self._due and self._due[0].tokens <= len(self._done):
            mishap = self._due.popleft()
            for index in mishap.boards:
                if self._chips[index] not in self._dead:
                    self._strike(mishap, self._chips[index])
            if mishap.kind != "powercut":
                self.struck.append((mishap.text, self._clock.time()))
            self._lasting.append(mishap)
            if mishap.seconds is not None:
                self._clock.call_later(mishap.seconds, self._heal, mishap)
            self._apply_lasting()
        if not self._due:
            for chip in self._chips:
                chip.registers.counting = 0

    def _strike(self, mishap: Mishap, chip: Chip) -> None:
        if mishap.kind == "kill":
            self._dead.add(chip)
            chip.power_off()
        elif mishap.kind == "reboot" and chip.has_power:
            chip.reset("hard")
        elif mishap.kind == "unplug":
            chip.unplug()
        elif mishap.kind == "powercut":
            self._cuts[chip].append(mishap)
            self._arm_cut(chip)

    def _arm_cut(self, chip: Chip) -> None:
        if self._cuts[chip] and not chip.registers.cut_after:
            chip.registers.cut_after = self._rng.randrange(*_CUT_AFTER_BYTES)

    def _power_was_cut(self, chip: Chip) -> None:
        if self._cuts[chip]:
            self.struck.append((self._cuts[chip].popleft().text, self._clock.time()))
        self._arm_cut(chip)

    def _heal(self, mishap: Mishap) -> None:
        self._lasting.remove(mishap)
        self._apply_lasting()
        for index in mishap.boards if mishap.kind == "unplug" else ():
            chip = self._chips[index]
            if not (self._affecting(chip, "unplug") or chip in self._dead):
                chip.plug()

    def _affecting(self, chip: Chip, kind: str) -> list[Mishap]:
        return [each for each in self._lasting if each.kind == kind and chip.index in each.boards]

    def _apply_lasting(self) -> None:
        for chip in self._chips:
            chip.registers.slowness = max((m.slowness for m in self._affecting(chip, "slow")), default=1)
        sides = {chip: self._affecting(chip, "partition") for chip in self._chips}
        for sender, receiver in itertools.permutations(self._chips, 2):
            for target in receiver.targets:
                sender.registers.severed[target] = sides[sender] != sides[receiver]
