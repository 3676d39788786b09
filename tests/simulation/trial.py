"""One schedule, run through the host's own `open_session`."""

import contextlib
import functools
import pprint
import traceback
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from espflock.cluster.recovery import Recovery
from espflock.cluster.where import Where
from espflock.errors import RunError, UserError
from espflock.models.cost import Workload
from espflock.modes.session import open_session
from espflock.modes.staying import Earlier
from espflock.progress import Observer
from tests.simulation import slots, verdict
from tests.simulation.firmware import Firmware
from tests.simulation.links import Console
from tests.simulation.schedule import WAIT_S
from tests.simulation.tasks import Task
from tests.simulation.world import Arrivals, Hang, HostDeath, World

SEED_VARIABLE = "ESPFLOCK_TEST_SEED"
_STARTS = 4  # that a user tries once all is calm

_firmware = functools.cache(Firmware)


@dataclass(frozen=True)
class Outcome:
    end: str
    decisions: list  # each failure's kind, and the action taken
    struck: list
    story: list


class Trial(Observer):
    def __init__(self, schedule, firmware):
        self.schedule = schedule
        self.world = World(schedule, firmware)
        self.task = Task(schedule)
        self.decisions = []
        self.began = False
        self.hosts = 0  # that have ended

    def note(self, text):
        self.world.log(text)

    def phase(self, name, total=None, unit=""):
        self.world.log(name)
        if name == "Finding the boards again":
            self.world.reach("search")
        elif name == "Loading shards" and self.decisions:
            self.world.reach("reload")

    def planned(self, plan, source):
        self.began = True
        self.replanned(plan)

    def replanned(self, plan):
        self.world.log(f"Plan: {[(shard['board'], shard['stages']) for shard in plan['shards']]}")

    def stand_ins(self):
        world, schedule, trial = self.world, self.schedule, self

        class Watched(Recovery):
            def decide(self, failure, now):
                decision = super().decide(failure, now)
                trial.decisions.append((failure.kind, decision.action))
                world.reach("recovery")
                return decision

        def plan(job, offers, link):
            return slots.plan(schedule.width, len(job.model.stages), offers, job.workload)

        def soon_to_wrap(limit):
            # Hosts start apart, as they do by chance in all but one of thousands of runs.
            return (limit - 1 - world.random.randrange(4) - 100 * self.hosts) % limit

        return {
            "espflock.cluster.connection.known_ports": lambda deployed=False: (
                [] if deployed else list(world.ports())
            ),
            "espflock.modes.pipeline.plan": plan,
            "espflock.modes.placement.plan_by_hand": slots.by_hand,
            "espflock.modes.placement.Earlier": lambda model, macs, lasting: Earlier(model, macs, False),
            "espflock.cluster.cluster.Arrivals": lambda _: Arrivals(world),
            "espflock.cluster.cluster.Console": functools.partial(Console, world),
            "espflock.cluster.cluster.secrets": SimpleNamespace(randbelow=soon_to_wrap),
            "espflock.cluster.gateway.is_back": lambda port, _: port in world.ports(),
            "espflock.cluster.gateway.os": SimpleNamespace(urandom=world.random.randbytes),
            "espflock.cluster.measurements.load": dict,
            "espflock.cluster.supervisor.Recovery": Watched,
            "flockcore.delivery._SEQUENCES": schedule.sequences,
        }

    def host(self):
        """From the command to its end."""
        schedule, task = self.schedule, self.task
        self.world.named_ports = list(self.world.ports()) if schedule.named_ports else ()
        where = Where(
            ports=self.world.named_ports,
            link="uart" if schedule.wired else None,
            baud=schedule.baud,
            retries=schedule.retries,
            wait=WAIT_S,
        )
        model = SimpleNamespace(
            name="chains", sha256="", stages=task.model.stages, indices=range(schedule.stages), notes=()
        )
        training, chunk = schedule.task == "train", 1 + schedule.seed % 3 // 2
        streams = 1 + schedule.seed % 2 if training else schedule.streams  # so that windows overlap
        workload = Workload(16, schedule.in_flight, streams, 1, training, chunk=chunk)
        self.began = False
        with open_session(model, task.adapter, workload, where, self) as session:
            getattr(task, schedule.task)(session.mode)
            assert session.mode.report()["boards"]

    def run(self):
        world = self.world
        refusals = 0
        while True:
            started_at = world.now
            try:
                self.host()
                return "finished"
            except HostDeath:
                world.log("The host dies")
            except (RunError, UserError) as error:
                world.log(f"{type(error).__name__}: {error}")
                if self.began:
                    return self.judge(error)
                refusals += started_at > world.faults.over_at
                if refusals == _STARTS:
                    assert verdict.may_refuse(world), "it does not start on sound boards"
                    return "refused"
                world.run_until(max(world.now, world.faults.over_at))
            self.hosts += 1
            world.run_until(world.now + world.random.choice([1, 700, 6000]))

    def judge(self, error):
        assert isinstance(error, RunError), "a run that has begun ends as if the user were at fault"
        if str(error).startswith("The run cannot go on"):
            assert not verdict.can_go_on(self.world), "it stops, though the live boards can hold the model"
            return "cannot go on"
        assert self.decisions[-1][1] == "give up" and len(self.decisions) > self.schedule.retries
        assert verdict.may_give_up(self.world), "it gives up, though the faults are within its budget"
        return "gave up"


def simulate(schedule):
    """Raises AssertionError, with the whole story, if anything is wrong."""
    trial = Trial(schedule, _firmware())
    try:
        with contextlib.ExitStack() as stack:
            for name, stand_in in trial.stand_ins().items():
                stack.enter_context(mock.patch(name, stand_in))
            end = trial.run()
        assert not trial.decisions or verdict.may_fail(trial.world), "it sees a failure where there is none"
    except (Exception, Hang) as error:
        story = "\n".join(trial.world.story[:150])
        raise AssertionError(
            f"Seed {schedule.seed}: {traceback.format_exception_only(error)[0].strip()}\n"
            f"{pprint.pformat(trial.schedule, width=150)}\n{story}\n"
            f"Replay it: {SEED_VARIABLE}={schedule.seed} ./test.sh -n0 -s tests/simulation -k drawn"
        ) from error
    return Outcome(end, trial.decisions, [fault for fault, _ in trial.world.faults.struck], trial.world.story)
