"""A conversation with a model that stays on its boards."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from espflock import defaults
from espflock.cluster.where import Where
from espflock.data.layouts import Turns
from espflock.data.pairs import PairEncoder, chat_template
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.modes.choice import AUTO
from espflock.modes.interface import Prompt
from espflock.modes.session import choose_context, choose_stop
from espflock.progress import Observer
from espflock.tasks.writing import Setup, Writer, checked_text, encode_framed
from espflock.template import SPACE, Frame, Template

_USER, _MODEL = "User:", "Assistant:"  # in the script that a model without a chat template continues
_ANSWER_SHARE = 4  # of the context, which earlier turns must leave for an answer, unless --tokens is less


class Wording:
    """How turns become a prompt: by the adapter's template, or else the model's, or else as a script."""

    def __init__(self, setup: Setup, system: str | None) -> None:
        self._tokenizer = tokenizer = setup.model.source.tokenizer
        self._system = checked_text(setup.model, system or "", "The system message")
        template = setup.template or (chat_template(tokenizer, self._system) if tokenizer.chat else None)
        self._encoder = PairEncoder(tokenizer, template) if template else None
        self.template = template or self._script(())
        self.remembers = not template or template.is_chat
        self.stop = () if template else (f"\n{_USER}", f"\n{_MODEL}")

    def _script(self, earlier: Turns) -> Template:
        turns = (f"{_USER} {question}\n{_MODEL} {answer}\n" for question, answer in earlier)
        return Template(
            "".join([f"{self._system}\n" * bool(self._system), *turns, f"{_USER} "]), f"\n{_MODEL} "
        )

    def frame(self, earlier: Turns) -> Frame:
        if self._encoder:
            return self._encoder.frame(self._system, earlier)
        return self._script(earlier).frame(self._tokenizer)


class Chat:
    """`turns` has each message with its answer, as far back as the context holds them."""

    def __init__(self, writer: Writer, setup: Setup, wording: Wording) -> None:
        self._writer, self._setup, self._wording = writer, setup, wording
        self._interrupted = threading.Event()
        self.turns: list[tuple[str, str]] = []

    def say(self, message: str) -> dict[str, Any]:
        """Gives the answer as `generate` does. The boards are fed only what their cache lacks."""
        self._interrupted.clear()
        if not (message := checked_text(self._setup.model, message, "The message").strip(SPACE)):
            raise UserError("The message is empty. Say something.")
        earlier, tokens = self._fitted(message)
        if forgotten := len(self.turns) - len(earlier):
            self._setup.observer.note(
                f"The context of {self._writer.context} tokens is full, so the model forgets the oldest "
                f"{forgotten} turn(s). A larger --context holds more."
            )
        count = min(self._setup.tokens, self._writer.context - len(tokens))
        prompt = Prompt(tokens, count, is_wanted=lambda: not self._interrupted.is_set(), resumes=True)
        result = self._writer.continue_ids([prompt], self._wording.template)
        del result["streams"]
        is_withdrawn = result["ended_by"] == "interrupt" and not result["answer"]
        self.turns = [
            *earlier,
            *[(message, result["answer"])] * (self._wording.remembers and not is_withdrawn),
        ]
        return result

    def interrupt(self) -> None:
        """Ends the answer that is being written. A signal handler or another thread may call it."""
        self._interrupted.set()

    def _fitted(self, message: str) -> tuple[Turns, list[int]]:
        """The turns that stay, and the prompt.

        Forgetting a turn moves all later ones, which must then be fed again. So it frees half the context.
        """
        model, context, earlier = self._setup.model, self._writer.context, tuple(self.turns)
        room = context - min(self._setup.tokens, max(context // _ANSWER_SHARE, 1))
        while earlier:
            tokens = self._wording.frame(earlier).encode(model.source.tokenizer, message)
            if len(tokens) <= room:
                return earlier, tokens
            earlier, room = earlier[1:], context // 2
        return (), encode_framed(model, message, context, self._wording.frame(()))


@contextlib.contextmanager
def chat(
    model: FilePath | None = None,
    *,
    where: Where,
    system: str | None = None,
    mode: str = AUTO,
    tokens: int = defaults.CHAT_TOKENS,
    temperature: float | None = None,
    top_k: int = 0,
    top_p: float = 1,
    repetition_penalty: float = 1,
    stop: str | Sequence[str] = (),
    seed: int = 0,
    adapter: FilePath | None = None,
    context: int | None = None,
    bits: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> Iterator[Chat]:
    """Loads the model for a conversation. An answer of up to `tokens` tokens streams to `observer.text`."""
    stop = choose_stop(stop)
    setup = Setup.of(model, adapter, tokenizer, trust_tokenizer, bits, mode, tokens, observer)
    if setup.experts:
        raise UserError("A chat has one adapter. Give the file of one expert, from the run's adapters/.")
    sampling = setup.sampling(temperature, seed, top_k, top_p, repetition_penalty)
    opened, wording = setup.model, Wording(setup, system)
    usual = defaults.CHAT_CONTEXT if wording.template.is_chat else defaults.PLAIN_CHAT_CONTEXT
    context = choose_context(opened.name, opened.source.shape, context, usual)
    least = len(wording.frame(()).encode(opened.source.tokenizer, "a")) + 1
    if least > context:
        raise UserError(
            f"With the template and the system message, a chat needs at least {least} tokens, and the "
            f"context is {context}.\nShorten --system, or raise --context."
        )
    if not wording.remembers:
        setup.observer.note("This adapter has learned single questions, so it gets each message by itself.")
    elif wording.stop:
        setup.observer.note(
            f"{opened.name} has no chat template, and may never have seen a conversation. "
            f'It continues a script of lines that begin with "{_USER}" and "{_MODEL}".'
        )
    # A turn feeds some tokens at once, and then writes about as many.
    hints = {"prompt": max(context // 4, 1), "window": max(context // 2, 1), "least_context": least}
    with setup.load(where, context, 1, sampling, (*stop, *wording.stop), idles=True, **hints) as writer:
        yield Chat(writer, setup, wording)
