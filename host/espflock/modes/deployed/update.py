"""Giving boards a new model: all of them or none, and nothing unasked that would stop a working gadget."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Mapping, Sequence

from espflock.devices.deployment import CLASSIFIER, TEXT
from espflock.devices.flashing.deployment import Parcel, Visit
from espflock.devices.known import known_ports, update_known
from espflock.devices.ports import find_again
from espflock.errors import RunError, UserError
from espflock.modes.deployed.visits import Stop, Visits
from espflock.modes.deployed.writer import Writer, writers


class Update:
    """With `remembers`, the PC lists the boards as deployed ones, and no other command opens their ports."""

    def __init__(self, visits: Visits, yes: bool, ask: Callable[[str], bool] | None, remembers: bool) -> None:
        self._visits, self._yes, self._ask, self._remembers = visits, yes, ask, remembers
        if remembers:
            known_ports(deployed=True)  # a damaged list must stop the update before it begins
        self.writers = writers(visits.open)
        self._answers: dict[Writer, bool] = {}
        self._saved: dict[Writer, bool] = {}

    def writer_on(self, stop: Stop) -> Writer | None:
        return next((writer for writer in self.writers if stop in writer.stops), None)

    def save(self, writer: Writer) -> bool:
        """Whether its adapter, if it has one, is now on the PC."""
        if writer not in self._saved:
            self._saved[writer] = writer.pull(self._visits)
        return self._saved[writer]

    def is_agreed(self, stop: Stop, lead: Stop | None, is_other_task: bool = True) -> bool:
        """`lead` is that of the language model to come, or None for a classifier."""
        visit, writer, record = stop.visit, self.writer_on(stop), stop.visit.record
        if writer and not _succeeds(writer, lead):
            if writer not in self._answers:
                problem = f"It holds a part of the language model {writer.record}, which would stop working."
                self._answers[writer] = self._agrees(stop, f"{problem} Go on?")
            if not self._answers[writer]:
                return False
        elif is_other_task and record and record.kind == CLASSIFIER and visit.has_own_main:
            question = f"Its main.py uses the classifier {record}, which would go. Go on?"
            if not self._agrees(stop, question):
                return False
        files = ", ".join(sorted(visit.in_the_way()))
        question = f"The firmware takes the place of your {files}. Save a copy, then replace?"
        return not files or self._agrees(stop, question)

    def _agrees(self, stop: Stop, question: str) -> bool:
        if not (self._yes or self._ask):
            raise UserError(f"{question} There is no terminal to ask on. Give --yes.")
        return self._yes or bool(self._ask and self._ask(f"{stop.target.port.name}: {question}"))

    def carry_out(self, parcels: Mapping[Stop, Parcel], freed: Sequence[Stop] = ()) -> None:
        """Boards switch in this order, so a lead comes last. Those `freed` serve again afterwards."""
        visits, stops = self._visits, list(parcels)
        for stop in stops:
            with visits.attempt(stop):
                writer = self.writer_on(stop)
                if writer and not self.save(writer):
                    stop.visit.save_writers_part()
                stop.visit.stage(parcels[stop], writer.files_on(stop) if writer else set())
            if stop.summary["status"]:
                visits.end(stops, "skipped")
                return
        _uninterrupted(lambda: self._switch(parcels, freed), visits)
        for stop in (stop for stop in stops if stop in visits.open):
            with visits.attempt(stop):
                if parcels[stop].record.kind != TEXT:
                    _try_out(stop)
                visits.end([stop], "deployed")

    def _switch(self, parcels: Mapping[Stop, Parcel], freed: Sequence[Stop]) -> None:
        visits, stops = self._visits, list(parcels)
        is_one_gadget = any(parcel.record.kind == TEXT for parcel in parcels.values())
        for step in (Visit.prepare, Visit.switch):
            for stop in (stop for stop in stops if stop in visits.open):
                with visits.attempt(stop):
                    step(stop.visit)
                if stop.summary["status"] and (is_one_gadget or step is Visit.prepare):
                    visits.end(stops, "skipped")
                    return
        for stop in (stop for stop in (*stops, *freed) if stop in visits.open):
            with visits.attempt(stop):
                stop.summary["deployed"] = parcels[stop].record.summary() if stop in parcels else None
                stop.summary["copies"] += [str(path) for path in stop.visit.backups.saved]
                if self._remembers and (port := find_again(stop.target.port)):
                    update_known(add=[port], deployed=stop in parcels)
                stop.visit.tidy() if stop in parcels else stop.visit.remove_model()


def _succeeds(writer: Writer, lead: Stop | None) -> bool:
    """Whether a language model with that lead takes its place, and leaves no program without its model."""
    if not lead:
        return False
    return writer.record.boards[:1] == (lead.visit.mac,) or bool(
        writer.lead and not writer.lead.visit.has_own_main
    )


def _uninterrupted(work: Callable[[], None], visits: Visits) -> None:
    """Ctrl-C takes effect afterwards."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        try:
            done.result()
        except KeyboardInterrupt:
            visits.note("The boards are switching to the new model. That takes a moment to finish.")
            while not done.done():
                with contextlib.suppress(KeyboardInterrupt):
                    concurrent.futures.wait([done])
            raise


def _try_out(stop: Stop) -> None:
    stop.visit.restart()
    rows = stop.visit.exercise()
    stop.summary["rows"] = None if isinstance(rows, str) else rows
    # Wi-Fi outlasts our soft reset, but not the hard one to come.
    if isinstance(rows, str) and "before Wi-Fi" not in rows:
        raise RunError(f"The model is on the board, but does not load: {rows}")
