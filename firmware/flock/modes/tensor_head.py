"""A board's rows of the embedding and the head. The boards exchange sums and maxima, and never logits."""

from flock.kernels.language import draw, tally
from flock.kernels.products import prepare
from flock.kernels.vectors import largest, narrow, softmax
from flock.modes.tensor_exchanges import bytes_of, call_steps, slowly_call_steps, word_of
from flockcore import const

if False:
    from collections.abc import Sequence
    from typing import Any

    from flock.modes.tensor_exchanges import Exchanges, Task
    from flock.stages.embedding import Embedding
    from flock.stages.token import Token

_WHOLE = const(0x20000000)  # all probabilities together
_MOST_POWERS = 65535 << 15  # their sum, as one board's word holds it


def _bits(magnitude: int) -> int:
    return len(bin(magnitude)) - 2 if magnitude else 0


class Rows:
    """Those of the tokens from `first` on. Its steps mirror those of a whole `Head`."""

    def __init__(self, group: "Exchanges", first: int, embedding: "Embedding", head: "Any") -> None:
        self.group, self.first, self.embedding, self.head = group, first, embedding, head
        self.count: int = head.inner
        self.chunk = head.chunk

    def row_of(self, token: int) -> int:
        """Or -1, if another board has it."""
        return token - self.first if 0 <= token - self.first < self.count else -1

    def embed(self, token: "Token", number: int) -> "Task":
        size, row = self.embedding.out_bytes, number - self.first
        if 0 <= row < self.count:
            call_steps(self.embedding, "look_up", token, row)
        run = size * (row < 0), size * (row < self.count)
        yield from self.group.exchange(token.x, run[0], run[1], False, self.group.inward)

    def forward(self) -> "Task":
        head = self.head
        yield from slowly_call_steps(head, "project", self.chunk)
        if not head.draws:
            yield from self.score(head.scored)
            return
        for token in head.scored:
            call_steps(head, "penalise", token, self.first)
            token.top = yield from self.sample(token)

    def likeliest(self, tokens: "Sequence[Token]") -> "Task":
        """Sets each one's `top`, and gives its logit."""
        own: list[int] = []
        for token in tokens:
            top = largest(self.count, token.out)
            own += token.out[top], self.first + top
        found, tops = (yield from self.group.compare(*own)), []
        for token in tokens:
            scores, ids = found.pop(0), found.pop(0)
            tops.append(max(scores))
            token.top = ids[scores.index(tops[-1])]
        return tops

    def softmax(self, tokens: "Sequence[Token]", tops: "list[int]", fine: bool) -> "Task":
        """Gives what the kernel gives, for each token."""
        count, own = self.count, []
        for token, top in zip(tokens, tops):
            token.out[count] = top  # which it then measures all against
            own.append(softmax(count + 1, token.exponent, token.out, 1, self.chunk.powers, 0, fine))
            own.append(tally(count, 15 * fine, token.out, 0, True))
            yield True
        found, totals = (yield from self.group.compare(*own)), []
        for token in tokens:
            total = min((sum(found.pop(0)) >> 15) + sum(found.pop(0)), _MOST_POWERS)
            totals.append(softmax(count, total, token.out, 1, 0, 29, fine))
        return totals

    def score(self, tokens: "Sequence[Token]") -> "Task":
        rows = [self.row_of(token.target) for token in tokens]
        targets = yield from self.group.compare(*[t.out[row] * (row >= 0) for t, row in zip(tokens, rows)])
        tops = yield from self.likeliest(tokens)
        totals = yield from self.softmax(tokens, tops, True)
        for token, target, top, total in zip(tokens, targets, tops, totals):
            call_steps(token, "set_loss", (top >> 1) - (sum(target) >> 1), token.exponent, total)

    def sample(self, token: "Token") -> "Task":
        head, scores, count = self.head, token.out, self.count
        tops = yield from self.likeliest((token,))
        if not head.temperature:
            return token.top
        yield from self.softmax((token,), tops, False)
        head.bounds[1] = 0
        mass, masses = _WHOLE, None
        if head.top_k:
            masses = yield from self.keep_largest(scores, head.top_k, False)
            mass = sum(masses)
        if head.top_p:
            masses = yield from self.keep_largest(scores, (mass * head.top_p >> 15) + 1, True)
            mass = sum(masses)
        if not masses:
            (masses,) = yield from self.group.compare(tally(count, 0, scores, 0, True))
        head.bounds[0] = sum(masses[: self.group.place])
        drawn = draw(count, head.seed, scores, mass, head.number, token.position, head.bounds)
        (ids,) = yield from self.group.compare(-1 if drawn < 0 else self.first + drawn)
        return token.top if max(ids) < 0 else max(ids)

    def keep_largest(self, probabilities: "Any", wanted: int, by_mass: bool) -> "Task":
        """It finds two bits in each exchange. Gives each board's sum."""
        group, rows, bounds, least = self.group, self.count, self.head.bounds, 0
        for bit in range(28, -1, -2):
            own = [tally(rows, 0, probabilities, least | step << bit, by_mass) for step in (1, 2, 3)]
            totals = yield from group.compare(*own)
            least |= sum(sum(each) >= wanted for each in totals) << bit
        equal = tally(rows, 0, probabilities, least, False) - tally(rows, 0, probabilities, least + 1, False)
        own = [
            tally(rows, 0, probabilities, least + 1, by_mass),
            tally(rows, 0, probabilities, least + 1, True),
            equal,
        ]
        above, masses, equals = yield from group.compare(*own)
        ties = (wanted - sum(above) - 1) // (least if by_mass and least else 1) + 1
        bounds[1] = least
        bounds[2] = ties - sum(equals[: group.place])
        for place, count in enumerate(equals):
            masses[place] += least * max(min(count, ties), 0)
            ties -= count
        return masses

    def peak(self, token: "Token") -> int:
        """The bits of the largest magnitude in a gradient, of which only the target's is negative."""
        scores, row = token.out, self.row_of(token.target)
        return _bits(max(scores[largest(self.count, scores)], ~scores[row] * (row >= 0), 0))

    def backward(self) -> "Task":
        """It must follow `forward` at once. Only a lead ends with the gradients."""
        head, group, count = self.head, self.group, self.count
        table, tokens, words = head.table, head.scored, head.sequencer.words
        own: list[int] = []
        for token in tokens:
            if (row := self.row_of(token.target)) >= 0:
                token.out[row] = 0
            own += tally(count, 0, token.out, 0, True), self.peak(token)
            yield True
        found, shifts, peaks = (yield from group.compare(*own)), [], []
        for token in tokens:
            scores, others = token.out, sum(found.pop(0))
            if (row := self.row_of(token.target)) >= 0:
                scores[row] = -others
            shifts.append(max(_bits(max(others - 1, 0)), max(found.pop(0))) - 29)
            narrow(count, shifts[-1], scores, 0, scores, 30, 60)
            prepare(count, 0, scores, table.scales, scores)  # with no bits, it only scales
            peaks.append(self.peak(token))
            yield True
        found = yield from group.compare(*peaks)
        for token, shift, peak, everyones in zip(tokens, shifts, peaks, found):
            bits = table.gradient_bits - max(everyones) + peak
            token.prepared = shift - 29 + prepare(count, bits, token.out, 0, token.out)
            out, ratios = word_of(token, "out"), word_of(token, "ratios")
            words[out], words[ratios] = words[ratios], words[out]
            yield True
        yield from slowly_call_steps(table, "transposed", words[word_of(head, "scored")])
        for token in tokens:
            yield from group.exchange(bytes_of(token.out, head.dim), 0, 4 * head.dim, True, group.inward)
