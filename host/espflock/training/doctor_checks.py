"""The checks of `doctor --full`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from espflock.cluster import checkup, discovery, findings, visits
from espflock.cluster.arrangement import survey
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.findings import FAULT, FAULT_LOSS, REPORT_IT, Finding
from espflock.cluster.where import Where
from espflock.devices.firmware import tier_of
from espflock.errors import RunError, UserError
from espflock.training.doctor_trial import Outcome, Trial

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
TOGETHER = ("links", "training", "estimate", "reboot")  # the checks of all boards at once, in their order

_ESTIMATE_ERROR = 0.25  # of the measured rate
_RETRIES = 3


class Acceptance:
    """`found` are all the boards that answer, and none of them works for another program.

    Paced boards run only while the cluster waits, so their REPLs are out of reach.
    """

    def __init__(self, cluster: Cluster, found: Sequence[Board], where: Where) -> None:
        self._cluster, self._where, self._paced = cluster, where, where.paced
        self.checks: list[dict[str, Any]] = []
        self.findings: list[Finding] = []
        self.boards: list[Board] = []  # under test, as they last answered
        for board in found:
            if reason := _reason_to_spare(board):
                self._add("board", board, SKIPPED, reason)
            else:
                self.boards.append(board)
        self._snapshots: dict[bytes, visits.Snapshot] = {}

    def run(self) -> tuple[list[dict[str, Any]], list[Finding]]:
        if not self.boards:
            return self.checks, [findings.NOT_RUN]
        visits.confine(self._cluster, self.boards)
        try:
            ready = self._check_kernels()
            self._check_together(self._serving(ready))
        finally:
            if not self._paced:
                self._restore()
        return self.checks, self.findings

    def _add(self, name: str, board: Board | None, status: str, detail: str, **figures: Any) -> None:
        check = {"name": name, "subject": board.key if board else "boards", "status": status}
        self.checks.append(check | {"detail": detail, "figures": figures})

    def _judge(
        self, name: str, board: Board | None, ok: bool, detail: str, cure: str = REPORT_IT, **figures: Any
    ) -> None:
        self._add(name, board, PASSED if ok else FAILED, detail, **figures)
        if not ok:
            problem = f"The check `{name}` failed. {detail}"
            self.findings.append(Finding(FAULT, "check", self.checks[-1]["subject"], problem, cure))

    def _meet_again(self) -> list[Board]:
        found = visits.meet_again(self._cluster, self.boards, self._where.wait)
        latest = {board.mac: board for board in (*self.boards, *found)}
        self.boards = list(latest.values())
        return found

    def _check_kernels(self) -> list[Board]:
        """A boot imports one tier, which the firmware has checked. Gives the boards that may go on."""
        self._cluster.observer.phase("Checking each tier of kernels")
        inspect = functools.partial(visits.inspect, self._snapshots)
        at_repl = {} if self._paced else visits.lend_ports(self._cluster, self.boards, inspect)
        for board in self.boards:
            self._judge_viper(board, at_repl.get(board.mac))
            self._judge_native(board)
        if self._paced:
            return self.boards
        ready = [board for board in self._meet_again() if board.mac in self._snapshots]
        for board in self.boards:
            if board not in ready:
                self._judge("board", board, False, "It did not come back from its REPL.", findings.WATCH_IT)
        return ready

    def _judge_viper(self, board: Board, failed: list[str] | Exception | None) -> None:
        if failed is None and board.about["tier"] == "viper":
            failed = board.about["failed_kernels"]
        if failed is None:
            self._add(
                "viper", board, SKIPPED, "The board has too little executable memory for these kernels."
            )
        elif isinstance(failed, Exception):
            self._judge("viper", board, False, f"The board gave no result. {failed}")
        else:
            self._judge_answers("viper", board, failed)

    def _judge_native(self, board: Board) -> None:
        """The vector kernels are an S3's native ones."""
        tier, note = board.about["tier"], board.about["tier_note"]
        if note or (board.is_hardware and tier != tier_of(board.profile)):
            detail = f"The board runs {tier}, since {note or 'faster kernels were not loaded'}."
            self._judge("native", board, False, detail, f"Run `espflock flash`. {REPORT_IT}")
        elif tier != "viper":
            self._judge_answers("native", board, board.about["failed_kernels"])
        else:
            kind = f"An {board.profile.chip}" if board.is_hardware else "A virtual board"
            self._add("native", board, SKIPPED, f"{kind} has only the viper kernels.")

    def _judge_answers(self, tier: str, board: Board, failed: list[str]) -> None:
        detail = f"Wrong answers: {', '.join(failed)}." if failed else "Every kernel gives its known answer."
        self._judge(tier, board, not failed, detail, failed_kernels=failed)

    def _serving(self, ready: Sequence[Board]) -> list[Board]:
        """The largest group that can work together. Plain `doctor` has a finding for each of the rest."""
        groups = discovery.by_network(board for board in ready if not discovery.unfit(board))
        serving = max(groups, key=len, default=[])
        for board in ready:
            if board not in serving:
                self._judge("board", board, False, "It cannot serve, so it did not train.", "See the rest.")
        return serving

    def _check_together(self, boards: list[Board]) -> None:
        left = list(TOGETHER)
        try:
            for name in self._steps(boards) if boards else ():
                left.remove(name)
        except (RunError, UserError) as error:
            finding = findings.of_error(error, boards)
            self._add(left.pop(0), None, FAILED, finding.problem)
            self.findings.append(finding)
        for name in left:
            self._add(name, None, SKIPPED, "An earlier check failed.")

    def _steps(self, boards: list[Board]) -> Iterator[str]:
        """Yields the name of each check that is done."""
        cluster, where = self._cluster, self._where
        cluster.boards = boards
        found = survey(cluster, boards, where.baud, where.fast_radio)
        if found.apart:
            sender, hearer = found.apart[0]
            rest = " Every board on the wires must be on USB." * found.link.ordered
            raise RunError(f"Board {hearer.name} does not hear board {sender.name}.{rest}")
        for probed in checkup.probe_links(cluster, boards, found.hearing, checkup.FULL):
            sent, arrived, hearer = probed.sent, probed.arrived, probed.hearer
            detail = f"{arrived} of {sent} full frames reached {hearer.name}."
            cure = findings.LINK_CURES[hearer.link]
            figures = {"to": hearer.key, "sent": sent, "arrived": arrived}
            self._judge("links", probed.sender, probed.loss < FAULT_LOSS, detail, cure, **figures)
        if not found.hearing:
            self._add("links", None, SKIPPED, "One board has no link to another.")
        yield "links"

        trial = Trial(cluster, found.order, found.link)
        wanted = trial.reference_sha256()
        outcome = trial.run(dataclasses.replace(where, retries=0))
        self._judge_adapter("training", outcome, wanted, "Training")
        yield "training"
        self._judge_estimate(outcome, boards)
        yield "estimate"
        if outcome.adapter_sha256 == wanted:
            outcome = trial.run(dataclasses.replace(where, retries=_RETRIES), reboot=True)
            if names := ", ".join(board.name for board in outcome.restarted):
                self._judge_adapter("reboot", outcome, wanted, f"With a restart of {names}, training")
            else:
                self._judge("reboot", None, False, "The board that was told to restart did not.")
            yield "reboot"

    def _judge_adapter(self, name: str, outcome: Outcome, wanted: str, which: str) -> None:
        got, count = outcome.adapter_sha256, len(self._cluster.boards)
        result = "the reference's adapter" if got == wanted else f"{got[:12]}, not the reference's"
        detail = f"{which} on {count} board{'s' * (count > 1)} gave {result}, {wanted[:12]}."
        figures: dict[str, Any] = {"adapter_sha256": got, "reference_sha256": wanted, "boards": count}
        self._judge(name, None, got == wanted, detail, **figures)

    def _judge_estimate(self, outcome: Outcome, boards: Sequence[Board]) -> None:
        if not self._paced and not all(board.is_hardware for board in boards):
            detail = "Virtual boards run at this PC's speed, so it cannot be judged. Add --paced."
            self._add("estimate", None, SKIPPED, detail)
            return
        rate, estimate = outcome.tokens_per_s, outcome.estimated_tokens_per_s
        detail = f"Measured {rate:.1f} tokens/s; the estimate is {estimate:.1f} ({estimate / rate - 1:+.0%})."
        ok = abs(estimate / rate - 1) <= _ESTIMATE_ERROR
        self._judge("estimate", None, ok, detail, tokens_per_s=rate, estimated_tokens_per_s=estimate)

    def _restore(self) -> None:
        cluster = self._cluster
        if not (touched := [board for board in self.boards if board.mac in self._snapshots]):
            return
        with contextlib.suppress(KeyboardInterrupt):  # the boards come first
            cluster.observer.phase("Putting the boards back as they were")
        for board in touched:  # a restart may have brought it back on another port
            gateways = (each for each in cluster.gateways.values() if each.mac == board.mac and not each.lost)
            board.gateway = next(gateways, board.gateway)
        same = visits.lend_ports(cluster, touched, functools.partial(visits.restore, self._snapshots))
        running = {board.mac for board in self._meet_again()}
        for board in touched:
            ok, detail = False, "Its files are not as they were."
            if isinstance(same[board.mac], Exception):
                detail = f"The test's files may still be on it. {same[board.mac]}"
            elif board.mac not in running:
                detail = "Its firmware did not start again."
            elif same[board.mac]:
                ok, detail = True, "Its files are as they were, and its firmware runs."
            self._judge("restored", board, ok, detail, f"Press RESET. {findings.WATCH_IT}")


def _reason_to_spare(board: Board) -> str | None:
    if board.deployed:
        return "It runs a deployed model, and was left alone."
    if not board.on_usb:
        return "It is not on USB, and was left alone."
    return None if board.runs_our_firmware else "Its firmware is from another version, and was left alone."
