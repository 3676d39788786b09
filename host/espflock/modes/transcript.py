"""One text on the PC, as its ids arrive."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from espflock.models.tokenizer import StreamDecoder, Tokenizer
from espflock.modes.interface import Prompt
from espflock.template import SPACE, Template
from flockcore.stops import Stops


class Transcript:
    """With the `template` of its prompt, it is an answer. Its `prompt` is no longer wanted after a stop."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Prompt, stop: Collection[str], template: Template | None
    ) -> None:
        self._decoder, self._template = StreamDecoder(tokenizer), template
        self._stops = Stops(stop, trims=bool(template))
        self._is_wanted: Callable[[], bool] = prompt.wanted
        self._tokens: list[int] = []
        self._written = ""
        self.opening = self._decoder.feed(prompt.tokens)
        self.prompt = replace(prompt, is_wanted=self._goes_on) if stop else prompt

    def _goes_on(self) -> bool:
        return not self._stops.has_stopped and self._is_wanted()

    def add(self, token: int) -> str:
        """Gives what can be shown now."""
        self._tokens.append(token)
        return self._take(self._decoder.feed([token]))

    def finish(self) -> str:
        return self._take(self._decoder.finish()) + self._stops.finish()

    def _take(self, piece: str) -> str:
        self._written += piece
        return self._stops.feed(piece)

    def result(self) -> dict[str, Any]:
        stops, template, written = self._stops, self._template, self._written
        written = written.removesuffix(stops.held) if stops.has_stopped else written
        texts = {"text": self.opening + written}
        if template:
            texts["answer"] = written.strip(SPACE)
            texts["text"] = texts["text" if template.is_empty else "answer"]
        return {**texts, "prompt_tokens": self.prompt.tokens, "tokens": self._tokens, "ended_by": self._end()}

    def _end(self) -> str:
        if self._stops.has_stopped:
            return "stop"
        if len(self._tokens) == self.prompt.count:
            return "length"
        return "model" if self._is_wanted() else "interrupt"
