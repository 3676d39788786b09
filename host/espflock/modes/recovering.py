"""Any mode on boards, made to outlast their failures.

The model path is integer, and a step's data and rate follow from its number. So a replay from the last
checkpoint, on whatever boards are left, ends with the same bits.
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from espflock.cluster.idling import Idling
from espflock.cluster.recovery import Failure
from espflock.data.corpus import Window
from espflock.models.adapter import Adapter
from espflock.modes.interface import Checkpoints, Learned, Mode, Prompt, Sampling, Step
from espflock.modes.placement import PlanSupervisor

Result = TypeVar("Result")


class Recovering(PlanSupervisor):
    """Its adapter is that of the last checkpoint."""

    _idling: Idling | None = None

    def idle(self, is_idle: bool) -> None:
        """While it is, the boards stay this host's, however long no work comes. Any work ends that."""
        if self._idling:
            self._idling.end()
        # The time of paced boards stands still meanwhile.
        self._idling = Idling(self.cluster) if is_idle and self.is_settled and not self.where.paced else None

    def start(self, adapter: Adapter | None) -> None:
        self._adapter = adapter
        list(self._attempt(lambda _: ()))  # loads the plan

    def _attempt(self, work: Callable[[Mode], Iterable[Result]]) -> Iterator[Result]:
        """`work` is called again after each failure, and must go on from where it was."""
        while True:
            try:
                idling, self._idling = self._idling, None
                if idling and (error := idling.end()):
                    raise error
                if not self.is_settled:
                    self.settle()
                yield from work(self._mode)
                return
            except Failure as failure:
                self.recover(failure)

    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        unanswered: deque[Window] = deque()
        fresh = _noted(windows, unanswered)

        def work(mode: Mode) -> Iterator[tuple[int, list[int]]]:
            for result in mode.score(itertools.chain(list(unanswered), fresh)):
                unanswered.popleft()
                self.worked()
                yield result

        return self._attempt(work)

    def train(self, steps: Iterable[Step], checkpoints: Checkpoints) -> Iterator[Learned]:
        unsaved: deque[Step] = deque()
        fresh = _noted(steps, unsaved)
        saved = reported = 0  # steps
        tokens_left = checkpoints.tokens
        finished = False

        def feed() -> Iterator[Step]:
            """Ends early when a better plan is to be had."""
            nonlocal finished
            yield from list(unsaved)
            for step in fresh:
                yield step
                if self._should_regroup(tokens_left):
                    return
            finished = True

        def work(mode: Mode) -> Iterator[Learned]:
            nonlocal reported, tokens_left, finished
            first, finished = saved, False

            def save(count: int, adapter: Adapter) -> None:
                nonlocal saved
                while saved < first + count:
                    unsaved.popleft()
                    saved += 1
                self._adapter = adapter
                checkpoints.save(saved, adapter)

            done = first
            own = dataclasses.replace(checkpoints, save=save, after_failure=self.recovery.attempted > 0)
            for learned in mode.train(feed(), own):
                done += 1
                self.worked(is_new=done > reported)
                if done > reported:
                    reported = done
                    tokens_left -= unsaved[done - saved - 1].positions
                    yield learned
            save(done - first, mode.adapter())

        while True:
            yield from self._attempt(work)
            if finished:
                return
            self.is_settled = False

    def consolidate(self, steps: Sequence[Step]) -> Adapter:
        (self._adapter,) = self._attempt(lambda mode: [mode.consolidate(steps)])
        self.worked()
        return self.adapter()

    def restore(self, adapter: Adapter) -> None:
        """Goes on with this adapter in place of its own."""
        self._adapter, self.is_settled = adapter, False

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        written: dict[int, list[int]] = {number: [] for number in prompts}

        def work(mode: Mode) -> Iterator[tuple[int, int]]:
            rest = {
                number: dataclasses.replace(
                    prompt, tokens=[*prompt.tokens, *own], count=prompt.count - len(own), written=len(own)
                )
                for number, prompt in prompts.items()
                if len(own := written[number]) < prompt.count and prompt.wanted()
            }
            for number, token in mode.generate(rest, sampling):
                written[number].append(token)
                self.worked()
                yield number, token

        return self._attempt(work)

    def adapter(self) -> Adapter:
        assert self._adapter
        return self._adapter

    def report(self) -> dict[str, Any]:
        (report,) = self._attempt(lambda mode: [mode.report()])
        return report | {"plan": self.plan.summary()}


def _noted(items: Iterable[Result], taken: deque[Result]) -> Iterator[Result]:
    """Unlike a generator, it outlives a consumer that is dropped half-way."""

    def note(item: Result) -> Result:
        taken.append(item)
        return item

    return map(note, items)
