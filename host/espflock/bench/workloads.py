"""The work that the scaling benchmark times."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from espflock import defaults
from espflock.cluster.loading import flash_blocks, key_of
from espflock.cluster.where import Where
from espflock.data.corpus import Window
from espflock.data.examples import read_examples
from espflock.demo import SHIP_LOG
from espflock.devices import profiles
from espflock.devices.flashing.ownership import STAGES
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.experts import Experts, build_router
from espflock.models.language import LanguageModel
from espflock.modes.interface import Checkpoints, Prompt, Sampling, Weights
from espflock.modes.session import Session, choose_sampling, open_session
from espflock.modes.tensor import slices as tensor_slices
from espflock.progress import Observer
from espflock.settings import Settings
from espflock.tasks.writing import encode_prompt
from espflock.training.schedule import Course

# Openings for measuring the ways of generating. Nothing is tuned on them.
PROMPTS = (
    "Mia found a shiny key under the mat.",
    "The old dog did not want to go outside.",
    "Ben and his sister built a tall tower.",
    "It was raining, so the two frogs",
    "Once there was a fox who liked to sing.",
    "Grandma baked a big cake for",
    "A little boat was lost on the lake.",
    "Tom woke up and saw snow.",
    '"Can I have your ball?" asked Sam.',
    "Deep in the forest lived a shy bear.",
    "Anna had a red kite, but",
    "The farmer's hen laid a blue egg.",
    "One morning, the moon forgot to go to bed.",
    "Max was scared of the dark.",
    "There was a tiny mouse in the kitchen.",
    "At the beach, Lucy dug a hole",
    "The train was late, and everyone",
    "A kind girl shared her lunch with",
    "Once upon a time, a robot wanted a friend.",
    "The cat jumped on the table and",
)

_BLOCK = 4096

Measured = tuple[dict[str, Any], Any]  # a row, and what was computed


@dataclass(frozen=True)
class Work:
    model: LanguageModel
    context: int
    tokens: int
    batch: int
    prompts: int  # these two are for `continue_prompts`
    temperature: float

    def train(self, where: Where) -> Measured:
        """On full windows, in a pipeline of every board."""
        context, tokens = self.context, self.tokens
        ids = self.model.source.tokenizer.encode(" ".join(each.text for each in read_examples(SHIP_LOG)))
        windows = [Window(ids[at : at + context + 1]) for at in range(0, len(ids) - context, context)]
        never = Checkpoints(lambda *_: None, tokens, every_s=math.inf)

        def learn(session: Session) -> tuple[int, object]:
            losses = []
            course = Course(windows, tokens, Settings(batch=self.batch))
            for step in course.train(session.mode, tokens, never, Observer()):
                losses.append(step["loss"])
                if step["tokens"] == tokens:
                    break  # fetching the adapter is no part of the rate
            return tokens, losses

        adapter, window = Adapter.fresh(self.model, defaults.RANK, 0), min(tokens, context)
        workload = Workload.for_training(context, defaults.RANK)
        hints: dict[str, Any] = {"window": window, "batch": min(self.batch, math.ceil(tokens / window))}
        return self._timed(learn, "train", where, workload, adapter, every_board=True, **hints)

    def generate(self, name: str, streams: int, where: Where) -> Measured:
        """In the same pipeline, at temperature 0, to the end of the context whatever the model writes."""
        prompt = Prompt([self.model.source.tokenizer.start], min(self.tokens, self.context - 1))

        def write(session: Session) -> tuple[int, object]:
            written = session.mode.generate(dict.fromkeys(range(streams), prompt), Sampling(0, 0, ()))
            return streams * prompt.count, sorted(written, key=lambda pair: pair[0])

        workload = Workload.for_generating(self.context, 0, streams)
        return self._timed(write, name, where, workload, window=prompt.count, every_board=True)

    def continue_prompts(self, mode: str, where: Where, every_board: bool = True) -> Measured:
        """One text after another, each until it ends or fills the context."""
        model, context = self.model, self.context
        encoded = [encode_prompt(model, text, context) for text in PROMPTS[: self.prompts]]
        asked = {n: Prompt(ids, min(self.tokens, context - len(ids))) for n, ids in enumerate(encoded)}
        given = sum(map(len, encoded))

        def write(session: Session) -> tuple[int, object]:
            written = list(session.mode.generate(asked, choose_sampling(model, self.temperature, 0)))
            written.sort(key=lambda pair: pair[0])
            return len(written) + given - len(asked), written

        hints: dict[str, Any] = {
            "prompt": round(given / len(asked)),
            "window": round((given + sum(each.count for each in asked.values())) / len(asked)) - 1,
            "temperature": self.temperature,
            "weights": Weights(model, None, Observer()),
        }
        workload = Workload.for_generating(context, 0, 1)
        if defaults.mode_named(mode).routed:  # one for each board, whose text is its share of the prompts
            count = len(profiles.parse_boards(where.sim or ""))
            experts = {str(at): Adapter.fresh(model, defaults.RANK, at) for at in range(count)}
            hints["experts"] = Experts(
                experts, build_router([encoded[at::count] or encoded for at in range(count)])
            )
            workload = Workload.for_generating(context, defaults.RANK, len(asked))
        row, written = self._timed(
            write, "generate", where, workload, mode=mode, every_board=every_board, **hints
        )
        share = len(written) / (len(written) + given - len(asked))
        return row | {"new_tokens_per_s": row["tokens_per_s"] * share}, written

    def _timed(
        self,
        work: Callable[[Session], tuple[int, object]],
        name: str,
        where: Where,
        workload: Workload,
        adapter: Adapter | None = None,
        **hints: Any,
    ) -> Measured:
        """`work` gives the number of its tokens, and what it computed."""
        boards = profiles.parse_boards(where.sim or "")
        stored = self._files(adapter, boards, hints.get("mode"))
        with open_session(
            self.model, adapter, workload, where, Observer(), stored=stored, **hints
        ) as session:
            started = session.seconds()
            tokens, computed = work(session)
            rate = tokens / (session.seconds() - started)
            report = session.mode.report()
        estimate = report["plan"]["estimate"]
        return {
            "boards": len(boards),
            "used": len(report["plan"]["shards"]),
            "mode": report["plan"]["mode"],
            "workload": name,
            "tokens_per_s": rate,
            "estimated_tokens_per_s": estimate["tokens_per_s"],
            "estimated": estimate["speedup"],
            "bottleneck": estimate["bottleneck"],
            "resends": sum(board["resends"] for board in report["boards"]),
            "source": session.source,
            **{key: report[key] for key in ("speculation",) if key in report},
        }, computed

    def _files(
        self, adapter: Adapter | None, boards: list[profiles.Profile], mode: str | None
    ) -> dict[str, bytes]:
        """The flash as an earlier run leaves it, which spares the upload. Empty if it would be crowded."""
        stages = self.model.stages
        blobs = [stage.blob() for stage in stages]
        blobs += [blob for index in range(len(stages)) if adapter and (blob := adapter.blob(index))]
        if defaults.mode_named(mode).slices:
            slices = tensor_slices.Widths.of(self.model).divide([1] * len(boards))
            blobs = [blob for own in slices for blob, _ in tensor_slices.files(self.model, None, own)]
        size = _BLOCK * sum(flash_blocks(len(blob), _BLOCK) for blob in blobs)
        return {STAGES + key_of(blob): blob for blob in blobs} if size < boards[0].filesystem * 2 / 3 else {}
