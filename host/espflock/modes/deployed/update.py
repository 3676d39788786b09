"""Giving boards a new model: all of them or none, and nothing unasked that would stop a working gadget."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from espflock.cluster.where import Where
from espflock.devices.deployment import TEXT
from espflock.devices.flashing.deployment import DeployedFiles, Visit
from espflock.devices.known import known_ports, update_known
from espflock.devices.ports import find_again
from espflock.errors import RunError, UserError
from espflock.models.classifier.deployed import is_same_task
from espflock.modes.deployed.serving import bring
from espflock.modes.deployed.stopped import StoppedBoard, skip, still_open
from espflock.modes.deployed.writer import Writer, writers
from espflock.progress import Observer


class Update:
    """The PC lists real boards as deployed ones, so that no other command opens their ports."""

    def __init__(
        self, boards: list[StoppedBoard], where: Where, ask: Callable[[str], bool] | None, observer: Observer
    ) -> None:
        self.boards, self._greeted, self._ask, self.observer = boards, still_open(boards), ask, observer
        self.remembers, self.are_named = not where.sim, bool(where.ports or where.only)
        if self.remembers:
            known_ports(deployed=True)  # a damaged list must stop the update before it begins
        self.writers = writers(self._greeted)
        self._answers: dict[Writer, bool] = {}

    def writer_on(self, board: StoppedBoard) -> Writer | None:
        return next((writer for writer in self.writers if board in writer.members), None)

    def may_take_writers_part(self, board: StoppedBoard, lead: StoppedBoard) -> bool:
        """For a language model that `lead` is to lead."""
        writer = self.writer_on(board)
        ends_a_gadget = board.visit.has_own_main or not self.are_named
        return self._may_take(board, None if writer and _succeeds(writer, lead) else writer, ends_a_gadget)

    def may_take_classifier(self, board: StoppedBoard, about: Mapping[str, Any]) -> bool:
        """Among boards that differ, one that was not named may be another gadget."""
        are_alike = len({each.visit.about.get("sha256") for each in self._greeted}) == 1
        is_meant = self.are_named or are_alike or is_same_task(board.visit.about, about)
        return self._may_take(board, self.writer_on(board), not is_meant)

    def _may_take(self, board: StoppedBoard, broken: Writer | None, ends_a_classifier: bool) -> bool:
        visit = board.visit
        if broken:
            if broken not in self._answers:
                problem = f"It holds a part of the language model {broken.record}, which would stop working."
                self._answers[broken] = self._agrees(board, f"{problem} Go on?")
            if not self._answers[broken]:
                return False
        elif ends_a_classifier and visit.runs_a_classifier:
            question = f"It runs the classifier {visit.record}, which would go. Go on?"
            if not self._agrees(board, question):
                return False
        paths = ", ".join(sorted(visit.in_the_way()))
        question = f"The firmware takes the place of your {paths}. Save a copy, then replace?"
        return not paths or self._agrees(board, question)

    def _agrees(self, board: StoppedBoard, question: str) -> bool:
        if not self._ask:
            raise UserError(f"{question} There is no terminal to ask on. Give --yes.")
        return self._ask(f"{board.target.port.name}: {question}")

    def carry_out(
        self, files: Mapping[StoppedBoard, DeployedFiles], freed: Sequence[StoppedBoard] = ()
    ) -> None:
        """Boards switch in this order, so a lead comes last. Those `freed` serve again afterwards."""
        lacking, in_use = {}, {}
        for board in files:
            with board.attempt():
                writer = self.writer_on(board)
                if writer and not writer.pull():
                    board.visit.save_writers_part()
                old = writer.files_on(board) if writer else set()
                lacking[board], in_use[board] = board.visit.stage(files[board], old)
            if board.status:
                skip(files)
                return
        bring(lacking, in_use, self.observer)
        if len(still_open(files)) < len(files):
            skip(files)
            return
        uninterrupted(lambda: self._switch(files, freed), self.observer)
        for board in still_open(files):
            with board.attempt():
                if files[board].record.kind != TEXT:
                    _try_out(board)
                board.end("deployed")

    def _switch(self, files: Mapping[StoppedBoard, DeployedFiles], freed: Sequence[StoppedBoard]) -> None:
        is_one_gadget = any(each.record.kind == TEXT for each in files.values())
        for step in (Visit.prepare, Visit.switch):
            for board in still_open(files):
                with board.attempt():
                    step(board.visit)
                if board.status and (is_one_gadget or step is Visit.prepare):
                    skip(files)
                    return
        for board in still_open([*files, *freed]):
            with board.attempt():
                board.facts["deployed"] = files[board].record.summary() if board in files else None
                board.facts["copies"] += [str(path) for path in board.visit.backups.saved]
                if self.remembers and (port := find_again(board.target.port)):
                    update_known(add=[port], deployed=board in files)
                board.visit.tidy() if board in files else board.visit.remove_model()


def _succeeds(writer: Writer, lead: StoppedBoard) -> bool:
    """Whether a language model with that lead takes its place, and leaves no program without its model."""
    return writer.record.boards[:1] == (lead.visit.mac,) or bool(
        writer.lead and not writer.lead.visit.has_own_main
    )


def uninterrupted(work: Callable[[], None], observer: Observer) -> None:
    """Ctrl-C takes effect afterwards."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        try:
            done.result()
        except KeyboardInterrupt:
            observer.note("The boards are switching to the new model. That takes a moment to finish.")
            while not done.done():
                with contextlib.suppress(KeyboardInterrupt):
                    concurrent.futures.wait([done])
            raise


def _try_out(board: StoppedBoard) -> None:
    board.visit.restart()
    rows = board.visit.exercise()
    board.facts["rows"] = None if isinstance(rows, str) else rows
    # Wi-Fi outlasts our soft reset, but not the hard one to come.
    if isinstance(rows, str) and "before Wi-Fi" not in rows:
        raise RunError(f"The model is on the board, but does not load: {rows}")
