"""Training, scoring and generating, each checked result by result against the reference."""

import random

from espflock.data.corpus import Window
from espflock.models.reference.fixed import Update
from espflock.modes.interface import Checkpoints, Prompt, Sampling, Step
from tests.simulation.chains import END, VOCABULARY, Model, Reference

_MANY_TOKENS = 10**6  # as in a run long enough for a new board to be worth its upload


class Task:
    """It outlives the host, as a run's folder does."""

    def __init__(self, schedule):
        self.schedule = schedule
        self.model = Model(schedule.stages, schedule.dim, schedule.file_bytes, schedule.file_bytes)
        self.adapter, self.saved = self.model.adapter, 0
        rng = random.Random(schedule.seed)
        self.windows = [
            Window(tokens := rng.choices(range(1, VOCABULARY), k=rng.randint(2, 4)), int(len(tokens) == 4))
            for _ in range(schedule.operations)
        ]

    def train(self, mode):
        batches = [
            self.windows[number : number + 1 + (number % 4 == 1)] for number in range(len(self.windows))
        ]
        steps = [Step(batch, [256, 9][: len(batch)], Update(100 + n)) for n, batch in enumerate(batches)]
        reference = Reference(self.model)
        losses, adapters = zip(*map(reference.train, steps), strict=True)
        adapters, first = (self.model.adapter, *adapters), self.saved

        def save(count, adapter):
            assert adapter == adapters[first + count], f"a wrong checkpoint after step {first + count}"
            assert first + count >= self.saved, "a checkpoint older than the last"
            self.adapter, self.saved = adapter, first + count

        checkpoints = Checkpoints(save, _MANY_TOKENS, self.schedule.checkpoint_s)
        _compare(mode.train(iter(steps[first:]), checkpoints), losses[first:], "loss")
        assert mode.adapter() == adapters[-1], "a wrong adapter"
        # As a run does at its end, on boards that must by now hold the trained adapter.
        _compare(mode.score(self.windows[:1]), [reference.score(self.windows[0])], "score")

    def score(self, mode):
        _compare(mode.score(iter(self.windows)), map(Reference(self.model).score, self.windows), "score")

    def generate(self, mode):
        sampling = Sampling(4096, self.schedule.seed, (END,))
        prompts = {
            n: Prompt(window.tokens, self.schedule.operations) for n, window in enumerate(self.windows[:3])
        }
        left = {n: Reference(self.model).generate(n, prompt, sampling) for n, prompt in prompts.items()}
        for number, token in mode.generate(prompts, sampling):
            assert left[number] and token == left[number].pop(0), f"a wrong token in text {number}"
        assert not any(left.values()), "a text ends too soon"


def _compare(results, expected, name):
    expected = list(expected)
    for result in results:
        assert expected and result == expected.pop(0), f"a wrong {name}"
    assert not expected, f"a {name} is missing"
