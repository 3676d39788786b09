"""From a vector to the next token's logits. The header's `inner` is the vocabulary."""

from collections.abc import Iterator, Sequence

import numpy as np

from espflock.models.adapter import Adapter
from espflock.models.cost import Workload, buffer_bytes
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Ints, Vector
from espflock.models.reference.fixed import NO_LIMITS, PENALTY_ONE, WEIGHT_ONE, Limits
from espflock.models.reference.stage import LastStage
from espflock.models.stages.embedding import VocabularySpec
from espflock.models.stages.matrix import Layout
from espflock.models.stages.norm import NormedSpec, ReferenceNorm
from espflock.models.stages.spec import Calls, Exchange, Slice

_PENALTY_BYTES = 1400  # its steps, and the module that keeps the ids


class Head(LastStage):
    is_fine = True

    def __init__(self, spec: "Spec", adapter: Adapter | None) -> None:
        super().__init__(spec, adapter)
        self.norm = ReferenceNorm(spec.sections["norm"])
        self.classifier = self.projections["classifier"]

    def logits(self, x: Vector, factor: int = ar.ONE) -> Vector:
        normed = self.norm.forward(x, factor)
        return self.classifier.forward(normed, self.classifier.prepare(normed))

    def weigh(self, weight: ar.Amount) -> None:
        """Multiplies the next gradient by `weight / WEIGHT_ONE`."""
        self.norm.inverse = Vector(
            self.norm.inverse.values * weight // WEIGHT_ONE, self.norm.inverse.exponent
        )

    def from_probabilities(self, probabilities: Ints, targets: Ints, losses: Ints) -> Vector:
        """The target's part is what the others have, which is more exact than what it lacks."""
        probabilities[np.arange(len(targets)), targets] = 0
        probabilities[np.arange(len(targets)), targets] = -ar.total(probabilities)[:, 0]
        shift = ar.narrowing(probabilities, 29, 60)  # lifts small ones, as `transposed` drops 8 bits
        gradient = Vector(ar.rounded(probabilities, shift), shift - 29)
        return ar.pack(self.norm.backward(ar.pack(self.classifier.matrix.transposed(gradient, 14))))

    def penalise(self, logits: Vector, penalty: int, history: Sequence[int]) -> Vector:
        """As in `transformers`: an id of the text has its logit divided, or multiplied if negative."""
        if not penalty:
            return logits
        values, ids = logits.values.copy(), list(history)
        own = values[:, ids]
        values[:, ids] = np.where(own < 0, own * penalty // PENALTY_ONE, own * PENALTY_ONE // penalty)
        return Vector(values, logits.exponent)

    def sample(
        self,
        x: Vector,
        temperature: int,
        seed: int,
        stream: int,
        position: int,
        limits: Limits = NO_LIMITS,
        history: Sequence[int] = (),
    ) -> int:
        """`x` holds one token, which is the last of the `history`."""
        if not temperature:
            return int(self.penalise(self.logits(x), limits.penalty, history).values.argmax())
        shift = 16 - temperature.bit_length()
        logits = self.logits(x, ar.ONE // (temperature << shift) << 15)
        logits = self.penalise(logits, limits.penalty, history)
        (probabilities,), _ = ar.softmax(Vector(logits.values, logits.exponent + shift - 3), 29)
        mass = 1 << 29
        if limits.top_k:
            mass = int((probabilities := ar.keep(probabilities, limits.top_k, by_mass=False)).sum())
        if limits.top_p:
            mass = int(
                (probabilities := ar.keep(probabilities, (mass * limits.top_p >> 15) + 1, by_mass=True)).sum()
            )
        return ar.draw(probabilities, mass, seed, stream, position, int(logits.values.argmax()))


class Spec(NormedSpec, VocabularySpec):
    """The norm carries log2(e), so that logits are base 2. A tied classifier is the embedding's table."""

    label = "head"
    reference_class = Head
    object_bytes = 256
    steps = NormedSpec.steps | {"head": (1370, 100)}

    @property
    def layouts(self) -> dict[str, Layout]:
        h = self.header
        return {} if h.follows_embedding else {"classifier": self.layout(h.inner, h.dim)}

    def shared_bytes(self, workload: Workload) -> dict[str, int]:
        # The head holds on to a text's ids until the next text has its own.
        histories = (workload.streams + 1) * buffer_bytes(4 * workload.context)
        penalty = {"penalty": _PENALTY_BYTES + histories} if workload.penalises else {}
        return super().shared_bytes(workload) | self.shared_saved(workload) | penalty

    def list_calls(self, calls: Calls) -> None:
        dim, vocabulary = self.header.dim, self.header.inner
        self._rank(calls, vocabulary)
        if calls.workload.training:  # only on the way back
            calls.call("softmax_fine tally narrow", vocabulary)
            calls.backward(self.layout(vocabulary, dim))
            calls.call("copy pack multiply pack normalise_backward pack", dim)
            calls.call("copy", dim + 1, times=2 * calls.workload.keeps)
        else:
            calls.call("softmax", vocabulary)
            calls.call("draw", vocabulary / 2)
            if calls.workload.penalises:  # the steps for an id take about as long as a call that does nothing
                calls.call("copy", 0, times=min(calls.workload.context, vocabulary) / 2)

    def _rank(self, calls: Calls, tokens: int) -> None:
        calls.call("normalise prepare", self.header.dim)
        calls.forward(self.layout(tokens, self.header.dim))
        calls.call("largest", tokens)

    def exchanges(self, part: Slice, calls: Calls, boards: int, samples: bool) -> Iterator[Exchange]:
        self._rank(calls, len(part.tokens))
        calls.by_hand(2, 1 + 6 * samples)
        if samples:
            calls.call("softmax tally outer narrow tally", len(part.tokens))
        yield from [Exchange(2)] * (4 if samples else 1)
