"""The clock, which jumps from event to event, and the host's view of it."""

import heapq
import itertools
import random

from flockcore import frames
from tests.simulation.board import Board, idle_ms
from tests.simulation.faults import Faults

LIMIT_MS = 600_000
_HOST_TURN_MS = 200  # with nothing but heartbeats to see to
_LONGEST_TURN_MS = 100  # that the host's clock counts of a time when it did not run


class HostDeath(BaseException):
    pass


class Hang(BaseException):
    pass


class World:
    def __init__(self, schedule, firmware):
        self.schedule, self.firmware, self.noise = schedule, firmware, schedule.noise
        self.random = random.Random(-schedule.seed)
        self.now = 0
        self.story = []
        self.held_until = self.host_away_until = 0
        self.host_dies = False
        self.named_ports = ()  # if there are any, the host opens no other
        self._events = []
        self._order = itertools.count()
        self.faults = Faults(self)
        self.reach = self.faults.reach
        self.boards = [Board(self, number, outfit) for number, outfit in enumerate(schedule.boards)]
        ring = self.boards + self.boards[:1] * (schedule.wired == "ring" and len(self.boards) > 2)
        for one, other in itertools.pairwise(ring if schedule.wired else ()):
            one.uarts[1].other, other.uarts[0].other = other.uarts[0], one.uarts[1]
        for board in self.boards:
            self.at(self.random.randrange(500), board.boot)
        self.run_until(500)

    def log(self, text):
        self.story.append(f"{self.now / 1000:8.3f}  {text}")

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def run_until(self, time, interruptions=()):
        """Ends early, though not within a millisecond, once there is something in `interruptions`."""
        events = self._events
        while events and events[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
            if interruptions:
                time = self.now
        self.now = time
        if time > LIMIT_MS:
            raise Hang

    def delays(self):
        """For each copy of a radio frame that arrives."""
        rng, noise = self.random.random, self.noise
        usual = max(self.held_until - self.now, 1)
        delays = [] if rng() < noise.loss else [usual + (rng() < noise.reordering) * int(30 * rng())]
        if rng() < noise.duplicates:
            delays.append(usual + int(10 * rng()))
        if rng() < noise.echoes:
            delays.append(usual + int(10_000 * rng()))
        return delays

    def ports(self):
        return {board.cable.port: board.cable for board in self.boards if board.cable.present}


class Arrivals:
    """Stands in for the host's clock and threads: the world runs while the host waits."""

    def __init__(self, world):
        self.world = world
        self.now = 0
        self._arrivals, self._urgent = [], []

    def seconds(self):
        return self.world.now / 1000

    def put(self, arrival):
        self._arrivals.append(arrival)
        if not arrival.frame or frames.type_of(arrival.frame) != frames.CAST:
            self._urgent.append(arrival)

    def take(self, gateways):
        world, started, wait_ms = self.world, self.world.now, _HOST_TURN_MS
        for gateway in gateways.values():
            if gateway.endpoint and gateway.lost is None:
                wait_ms = idle_ms(gateway.endpoint, self.now, wait_ms)
        world.run_until(started + max(wait_ms, 1), self._urgent)
        self.now += world.now - started
        if world.host_dies:
            world.host_dies = False
            raise HostDeath
        if world.host_away_until > world.now:
            world.run_until(world.host_away_until)
            self.now += _LONGEST_TURN_MS
        arrivals, self._arrivals = self._arrivals, []
        self._urgent.clear()
        return arrivals
