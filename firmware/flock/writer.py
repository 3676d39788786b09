"""The language model that `espflock deploy` left on the boards, for the main.py of the one that leads.

    from flock.writer import Model  # before Wi-Fi starts

    for piece in Model().generate("Once upon a time"):
        print(piece, end="")

    answer, confidence = Model().answer("turn on the fan")  # with an adapter that was trained on pairs

    print("".join(Model().generate("What is a sparrow?", chat=True)))

The lead does what the host otherwise would. It tells the others what to load, and does so again whenever
one restarts. The text so far is then fed again, so a failure changes no token.
See docs/guides/generating.md and docs/guides/gadget.md.
"""

# ruff: noqa: E402
import json
import os
import struct
import time

import machine
import network

from flock import borrow, densely

# As at a boot, since objects that lie scattered get in the way when the heap grows.
densely(borrow("flock.tier").choose)  # all the kernels, before Wi-Fi takes the memory that they need
for name in ("flock.calls", "flock.jobs", "flock.vocabulary"):
    densely(__import__, name)

from flock.jobs import Text
from flock.node import Node
from flock.vocabulary import Vocabulary
from flockcore import const, frames, messages

if False:
    from collections.abc import Collection, Iterator
    from typing import Any

    from flockcore.frames import Buffer

_FOLDER = const("/espflock/model/")
_VERSION = const(1)
_OWN = const(0)  # the address of a caller that is this board
_STALL_MS = const(15000)
_ERRORS = const(3)  # in a row
_LARGEST = const(0x3FFFFFFF)


def _whole(name: str, value: "Any") -> int:
    """JSON and arithmetic give floats such as 5.0."""
    if not isinstance(value, (int, float)) or not 0 <= value <= _LARGEST or value % 1:
        raise ValueError("%s is a whole number from 0 to 2**30 - 1, and not %r" % (name, value))
    return int(value)


class _Lead(Node):
    def __init__(self, *settings: "Any") -> None:
        super().__init__(*settings)
        self.boots: dict[int, int] = {}  # of each other board of the plan, by address; 0 until it is heard
        self.loading: list[int] = []
        self.unasked: list[int] = []
        self.trouble = ""  # why the plan must begin again
        self.has_failed = False  # by an error on a board
        self.baud: Any = None  # what chooses the rate, on wires

    def route(self, frame: "Buffer", from_host: bool) -> None:
        if frames.type_of(frame) == frames.CAST:
            self.hear(frame)
        super().route(frame, from_host)

    def hear(self, frame: "Buffer") -> None:
        source = frames.field(frame, frames.SOURCE)
        start, layout = frames.HEADER + messages.BODY, messages.HEARTBEAT_LAYOUT
        is_whole = len(frame) == start + struct.calcsize(layout)
        if is_whole and source in self.boots and frame[frames.HEADER] == messages.HEARTBEAT:
            fields = struct.unpack_from(layout, frame, start)
            boots = fields[1]
            if self.baud:
                self.baud.hear(source, fields[7], fields[10])
            if 0 < self.boots[source] < boots:
                self.trouble = "restart"
            self.boots[source] = max(self.boots[source], boots)  # a lower count is a recording

    def handle(self, source: int, message: bytearray) -> None:
        kind, _, plan, _, _ = messages.header(message)
        if kind == messages.BUSY and plan == self.plan and source in self.loading:
            self.boots[source] = 0  # a host has died, and its lease runs out. So ask after each heartbeat.
            self.unasked.append(source)
        elif kind not in (messages.REPLY, messages.ERROR):
            super().handle(source, message)
        elif plan == self.plan and kind == messages.ERROR:
            self.has_failed = True
            self.trouble = bytes(message[messages.BODY :]).decode()
        elif plan == self.plan and source in self.loading:
            self.loading.remove(source)

    def answer(self, caller: "tuple[int, int, int]", kind: int, result: object, cause: int = 0) -> None:
        if caller[0] != _OWN:
            super().answer(caller, kind, result, cause)


class Model:
    """`generate` raises OSError once a board has been missing for `patience` seconds. None waits for ever."""

    def __init__(self, patience: "float | None" = None) -> None:
        start = borrow("flock.start")
        self._plan = plan = start.deployment()
        if plan.get("version") != _VERSION or "boards" not in plan:
            raise OSError(
                "this board leads no language model; `espflock deploy MODEL` names the one that does"
            )
        with open("/espflock/settings.json") as file:
            is_wired = json.load(file)["installed"]["link"] == "uart"
        is_alone = len(plan["boards"]) == 1
        if not (is_wired or is_alone):
            __import__("flock.links.cipher")  # since even asking starts the driver
            if network.WLAN(network.STA_IF).isconnected():
                raise OSError("the cluster needs the radio; leave Wi-Fi off, or flash with --link uart")
        self._node = node = densely(start.prepare, _Lead, is_alone)
        if node.about["link_error"]:
            raise OSError("the link did not start: " + node.about["link_error"])
        node.about["capacity"] = 0
        node.boots = {each[0]: 0 for each in plan["boards"][1:]}
        if is_wired and not is_alone and node.about["installed"]["baud"] > node.link.baud:
            node.baud = borrow("flock.links.baud").Baud(node, list(node.boots))
        self.context: int = plan["context"]
        path = _FOLDER + plan["tokenizer"]
        if "byte_level" in plan:
            self._vocabulary = borrow("flock.byte_pairs").BytePairs(path, self._pause, self.context)
        else:
            self._vocabulary = Vocabulary(path, self._pause)
        self._patience = patience
        self._answering: Any = None
        self._penalises = False
        self._cached: Any = ()  # the ids before a question, if the boards have their keys and values

    def answer(
        self,
        question: str,
        choices: "Collection[str] | None" = None,
        trained_words: bool = False,
        threshold: "float | None" = None,
    ) -> "tuple[str | None, float]":
        """The likeliest answer, and a confidence from 0 to 1. Below the threshold, the answer is None.

        It is one of the `choices`, or with `trained_words`, has only words of the training answers.
        """
        if "lexicon" not in self._plan:
            raise OSError("no adapter that answers; train on pairs, and `espflock deploy` that run")
        answering = self._answering = self._answering or borrow("flock.answering")
        with open(_FOLDER + self._plan["lexicon"], "rb") as file:
            answer = answering.Answer(self._vocabulary, file, choices, trained_words, threshold)
            try:
                known = self._encoded(question)
            except ValueError:  # too long, or in unknown characters, and so like none that it has learned
                return None, 0.0
            for _ in self._continued(known, self.context + 1, 0, (0, 0, 0, 0, 0), answer.job):
                pass
            return answer.judged(question)  # type: ignore[no-any-return]

    def generate(
        self,
        prompt: str = "",
        tokens: int = 64,
        temperature: "float | None" = None,
        seed: "int | None" = None,
        top_k: int = 0,
        top_p: float = 1,
        go_on: bool = False,
        repetition_penalty: float = 1,
        stop: "str | Collection[str]" = (),
        chat: bool = False,
    ) -> "Iterator[str]":
        """The text after the prompt, a token at a time. With `go_on`, another text follows one that ends.

        An adapter that was trained on pairs takes a bare question, and gives its likeliest answer alone.
        With `chat`, so does a model with a chat template, but it draws as usual.
        """
        frame = self._plan.get("frame") or (self._plan.get("chat") if chat else None)
        if chat and not frame:
            raise OSError("the deployed model has no chat template, or no room for it in its context")
        stop = (stop,) if isinstance(stop, str) else stop
        if not all(isinstance(each, str) and each for each in stop):
            raise ValueError("each stop is a text of one or more characters")
        if temperature is None:
            temperature = 0 if "frame" in self._plan and not top_k and top_p == 1 else 0.8
        if seed is None:
            seed = int.from_bytes(os.urandom(4), "little") & _LARGEST
        tokens, seed, top_k = _whole("tokens", tokens), _whole("seed", seed), _whole("top_k", top_k)
        if not (0 <= temperature <= 4 and 0 <= top_p <= 1 and 0.5 <= repetition_penalty <= 2):
            raise ValueError("temperature is 0 to 4, top_p 0 to 1, and repetition_penalty 0.5 to 2")
        known = self._encoded(prompt, frame)
        heat = max(round(temperature * 4096), 1) if temperature and top_p and top_k != 1 else 0
        share = min(max(round(top_p * 32768), 1), 32767) if top_p < 1 else 0
        penalty = round(repetition_penalty * 4096)
        sampling = heat, seed, top_k, share, 0 if penalty == 4096 else penalty
        if sampling[4] and not self._penalises:  # the boards load its steps only now, since they take heap
            self._penalises = True
            self._node.release()
        pieces = self._pieces(known, tokens, sampling, go_on, not frame)
        if not (frame or stop):
            yield from pieces
            return
        from flockcore.stops import Stops

        stops = Stops(stop, bool(frame))
        for piece in pieces:
            if piece := stops.feed(piece):
                yield piece
            if stops.has_stopped:
                return
        if piece := stops.finish():
            yield piece

    def _pieces(
        self, known: "list[int]", tokens: int, sampling: "Any", go_on: bool, rolls: bool
    ) -> "Iterator[str]":
        """Only a text that `rolls` goes beyond the context."""
        vocabulary, start = self._vocabulary, [self._plan["start"]]
        vocabulary.pending = b""
        number, is_first = 0, known == start
        while tokens > 0:
            length = min(len(known) + tokens, self.context)
            for token in self._continued(known, length, number, sampling):
                tokens -= 1
                yield vocabulary.decode(token, is_first)
                is_first = False
            number += 1  # so that the same positions draw anew
            if rolls and len(known) == length:
                known = start + known[-(self.context // 2) :]
            elif rolls and go_on:
                known, is_first, tokens = start[:], True, tokens - 1
                yield "\n"
            else:
                return

    def _encoded(self, prompt: str, frame: "Any" = None) -> "list[int]":
        """Within a template, by default the adapter's, as `espflock.template.Frame` does it."""
        if not isinstance(prompt, str):
            raise TypeError("the prompt is no text")
        plain: Any = [self._plan["start"]], "", "", [], False
        first, lead, trail, last, trims = frame or self._plan.get("frame") or plain
        if not self._vocabulary.may_fit(prompt, self.context):
            raise ValueError("the prompt has more tokens than the context, which has %d" % self.context)
        own = self._vocabulary.encode(lead, prompt.strip() if trims else prompt, trail)
        if (length := len(first) + len(own) + len(last)) >= self.context:
            raise ValueError("the prompt has %d tokens or more, and the context %d" % (length, self.context))
        tokens = list(own)
        if self._plan.get("unknown") in tokens:
            raise ValueError("the model has no token for a character of the prompt")
        return first + tokens + last  # type: ignore[no-any-return]

    def _continued(
        self, known: "list[int]", length: int, number: int, sampling: "Any", kind: "Any" = Text
    ) -> "Iterator[int]":
        """Adds to `known` until it has that length, or the text ends."""
        node, job, errors, done = self._node, None, 0, 0
        moved_at, stall_ms = time.ticks_ms(), _STALL_MS + self._plan.get("trip_ms", 0)
        opening = (self._plan.get("frame") or self._plan.get("chat") or ((),))[0]
        opening = opening if known[: len(opening)] == opening else ()
        while True:
            if node.trouble or not node.shard or time.ticks_diff(time.ticks_ms(), moved_at) > stall_ms:
                errors += node.has_failed
                if errors == _ERRORS:
                    raise OSError("a board fails; run `espflock deploy` again\n" + node.trouble)
                job = None
                self._gather()
                moved_at = time.ticks_ms()
                continue
            if not job:
                for abandoned in node.shard.jobs[0]:
                    abandoned.stop()
                kept = len(self._cached) * (known[: len(self._cached)] == self._cached != known)
                self._cached, given = (), len(known)
                node.caller = (_OWN, node.plan, 0)
                settings = sampling + (self._plan["ends"], kept)
                job = kind(node.shard, 0, number, known[:], length - len(known), *settings)
            if len(known) < len(job.tokens):
                if len(known) == given:  # later, the caller may have written another text meanwhile
                    self._cached = opening
                known.append(job.tokens[len(known)])
                yield known[-1]
                moved_at, errors = time.ticks_ms(), 0
            elif job not in job.queue:
                return
            else:
                if node.baud:
                    node.baud.poll()
                self._turn()
            if job.done != done:
                moved_at, done = time.ticks_ms(), job.done

    def _pause(self) -> None:
        self._turn(True)

    def _turn(self, if_due: bool = False) -> None:
        try:
            if if_due:
                self._node.pause()
            elif not self._node.turn():
                machine.idle()
        except BaseException:  # also Ctrl-C. The work is half done, so the next text begins with a new plan.
            self._node.release()
            raise

    def _part_of(self, board: "list[Any]") -> "dict[str, Any]":
        """As `espflock.cluster.loading` would send it."""
        part = {key: self._plan[key] for key in ("owners", "context", "in_flight")}
        part["chunk"] = self._plan.get("chunk", 1)
        if self._penalises:
            part["penalises"] = True
        part.update(mode="pipeline", stages=board[2], streams=1, training=False, fast_radio=True)
        return dict(part, **self._plan.get("parts", {}).get(board[1], {}))

    def _gather(self) -> None:
        """Returns once every board serves a new plan, or with new trouble."""
        node, plan = self._node, self._plan
        if node.baud:
            node.baud.reset(node.trouble == "restart")
        node.trouble, node.has_failed, self._cached = "", False, ()
        node.caller = (_OWN, (node.plan or struct.unpack("<H", os.urandom(2))[0]) % 0xFFFF + 1, 0)
        node.call("load", self._part_of(plan["boards"][0]))
        node.loading, node.unasked, waited_ms = list(node.boots), list(node.boots), 0
        while node.loading and not node.trouble:
            started = time.ticks_ms()
            for board in [each for each in plan["boards"] if each[0] in node.unasked and node.boots[each[0]]]:
                node.unasked.remove(board[0])
                call = json.dumps(["load", self._part_of(board)]).encode()
                node.endpoint.send(board[0], messages.pack(messages.CALL, node.plan, 0, call))
            self._turn()
            waited_ms += time.ticks_diff(time.ticks_ms(), started)
            if self._patience is not None and waited_ms > 1000 * self._patience:
                node.release()
                missing = [board[1] for board in plan["boards"] if board[0] in node.loading]
                raise OSError("no answer from " + ", ".join(missing))
