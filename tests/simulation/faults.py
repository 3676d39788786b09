"""What each kind of fault does to the world."""

from tests.simulation.flash import PowerCut

_LONGEST_SLOWNESS_MS = 6000
_LONGEST_ABSENCE_MS = 15_000


class Faults:
    def __init__(self, world):
        self.world = world
        self.struck = []  # each fault, and its board
        self.over_at = 0  # when the last passing one ends
        self._waiting = {}
        self._counts = {}
        self._stragglers = []
        for fault in world.schedule.faults:
            self._waiting.setdefault((fault.moment, fault.count), []).append(fault)

    def reach(self, moment, board=None):
        world = self.world
        count = self._counts[moment] = self._counts.get(moment, 0) + 1
        while moment == "reload" and self._stragglers:
            self._stragglers.pop()()
        cut = False
        for fault in self._waiting.get((moment, count), ()):
            if fault.kind == "power_cut":
                cut = True
                world.at(world.now, self._strike, fault, board)
            else:
                victim = world.boards[fault.board] if fault.board is not None else board or world.boards[0]
                world.at(world.now + fault.after_ms, self._strike, fault, victim)
        if cut:
            raise PowerCut

    def _strike(self, fault, board):
        self.world.log(f"{fault.kind} strikes board {board.address}")
        self.struck.append((fault, board))
        self.over_at = max(self.over_at, self.world.now)
        getattr(self, fault.kind)(board, fault)

    def _undo(self, duration_ms, action):
        self.over_at = max(self.over_at, self.world.now + duration_ms)
        self.world.at(self.world.now + duration_ms, action)

    def _raise_for(self, duration_ms, thing, name, by=1):
        """For good, without a duration."""
        setattr(thing, name, getattr(thing, name) + by)
        if duration_ms:
            self._undo(duration_ms, lambda: setattr(thing, name, getattr(thing, name) - by))

    def kill(self, board, fault):
        board.power(False)

    def outage(self, board, fault):
        board.power(False)
        self._undo(fault.duration_ms, lambda: board.power(True))

    power_cut = outage

    def reboot(self, board, fault):
        board.power(False)
        board.power(True)

    def newcomer(self, board, fault):
        board.power(True)

    def pulled_cable(self, board, fault):
        """The board has a battery. A board without a cable stands for the first, which relays."""
        cable = board.cable if board.cable.port else self.world.boards[0].cable
        self._raise_for(not fault.lasting and fault.duration_ms, cable, "pulled")
        cable.check()
        if not self.world.schedule.named_ports and self.world.random.random() < 0.5:
            cable.port += "'"

    def partition(self, board, fault):
        side = 1 << len(self.struck)
        for each in self.world.boards:
            if each is board or self.world.random.random() < 0.2:
                self._raise_for(not fault.lasting and fault.duration_ms, each, "side", side)

    def halves(self, board, fault):
        """A partition before that board."""
        for each in self.world.boards[self.world.boards.index(board) :]:
            self._raise_for(fault.duration_ms, each, "side")

    def straggler(self, board, fault):
        """Out of range until the others load a new plan. It then goes on with the old one."""
        side = 1 << len(self.struck)
        board.side |= side

        def come_back():
            board.side &= ~side

        self._stragglers.append(come_back)
        self._undo(_LONGEST_ABSENCE_MS, come_back)

    def deafness(self, board, fault):
        self._raise_for(not fault.lasting and fault.duration_ms, board, "deaf")

    def slowness(self, board, fault):
        self._raise_for(min(fault.duration_ms, _LONGEST_SLOWNESS_MS), board, "slow")

    def delay(self, board, fault):
        """The radio's frames are held up, then all arrive."""
        self.world.held_until = self.world.now + fault.duration_ms
        self._undo(fault.duration_ms, lambda: None)

    def less_memory(self, board, fault):
        board.slots = max(board.slots // 2, 1)
        if board.node and board.free_bytes() < 0:
            self.memory_error(board, fault)

    def memory_error(self, board, fault):
        board.errors.append(MemoryError("memory allocation failed"))

    def computation_error(self, board, fault):
        board.errors.append(IndexError("list index out of range"))

    def broken_board(self, board, fault):
        board.broken = True

    def bad_flash(self, board, fault):
        if files := board.flash.files:
            path = self.world.random.choice(sorted(files))
            files[path] = files[path][:-1] + bytes(byte ^ 1 for byte in files[path][-1:])

    def host_death(self, board, fault):
        self.world.host_dies = True

    def host_stall(self, board, fault):
        self.world.host_away_until = self.world.now + fault.duration_ms
        self._undo(fault.duration_ms, lambda: None)
