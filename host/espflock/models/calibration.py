"""Makes a language model of narrow weights from its int8 one, which writes the text to calibrate on.

It needs no file and no tokenizer, and computes only in integers. So every PC makes the same model.
"""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from espflock.defaults import INT8
from espflock.models.llama import Llama
from espflock.models.model import Model
from espflock.models.reference import arithmetic as ar
from espflock.models.reference import packed_ids
from espflock.models.reference.arithmetic import Ints, Vector
from espflock.models.reference.stage import Cache
from espflock.models.rounding import Feedback, rounded
from espflock.models.stages import attention
from espflock.models.stages.matrix import Matrix
from espflock.models.stages.narrow_matrix import LAYOUTS, NarrowMatrix
from espflock.models.stages.norm import ReferenceNorm
from espflock.models.stages.spec import StageSpec
from espflock.progress import Observer

_TEXTS, _TOKENS = 32, 64  # twice as many tokens gain half a percent of perplexity
_START = 1  # the id that begins a text in most vocabularies
_STRIDE = 7919  # between the ids that begin the other texts


def sha256_at(sha256: str, bits: int) -> str:
    """From the hash of the model in float, which is also that of its int8 one."""
    return sha256 if bits == INT8 else hashlib.sha256(f"{sha256} in {bits} bits".encode()).hexdigest()


def narrowed(model: Model[Llama], bits: int, observer: Observer) -> Model[Llama]:
    texts = _own_texts(model, observer)
    embedding, *others = model.stages
    sizes = (layout.rows * layout.columns for stage in model.stages for layout in stage.layouts.values())
    observer.phase(f"Rounding the weights to {bits} bits, which is done only once", sum(sizes), "weights")
    stages = []
    for stage, inputs in zip(others, _inputs(model.stages, texts), strict=True):
        matrices, feedbacks = {}, {}
        for name, matrix in stage.matrices.items():
            if (key := id(inputs[name])) not in feedbacks:
                flat = inputs[name].reshape(texts.size, -1).astype(np.float64)
                feedbacks[key] = Feedback.of(flat.T @ flat)
            matrices[name] = rounded(matrix, feedbacks[key], bits, observer.advance)
        stages.append(_with(stage, matrices, model.source))
    table = matrices["classifier"]
    if not stages[-1].header.follows_embedding:  # no product uses the table, so all its errors count alike
        alike = Feedback.of(np.eye(embedding.header.dim))
        table = rounded(embedding.matrices["table"], alike, bits, observer.advance)
    stages.insert(0, _with(embedding, {"table": table}, model.source))
    return replace(model, sha256=sha256_at(model.sha256, bits), stages=tuple(stages))


def _with(stage: StageSpec, matrices: Mapping[str, NarrowMatrix], llama: Llama) -> StageSpec:
    layout = LAYOUTS[next(iter(matrices.values())).bits]
    stage, sections = (
        replace(stage, header=copy.copy(stage.header), layout=layout),
        {**stage.sections, **matrices},
    )
    if isinstance(stage, attention.Spec):  # whose bounds on keys and values follow from the matrices
        sections = stage.completed(sections, llama.shape, llama.blocks[stage.layer])
    return replace(stage, sections=sections)


def _own_texts(model: Model[object], observer: Observer) -> Ints:
    """Drawn side by side at a temperature of 1."""
    observer.phase("Having the model write text to calibrate on", _TEXTS * (_TOKENS - 1))
    reference, cache = model.reference(), Cache()
    texts = np.full((_TEXTS, _TOKENS), _START)
    texts[1::2, 0] = np.arange(_TEXTS // 2) * _STRIDE
    texts %= model.stages[-1].header.inner
    for at in range(1, _TOKENS):
        x = reference.forward(packed_ids(texts[:, at - 1 : at].tolist()), cache)
        probabilities, _ = ar.softmax(reference.last.logits(x), 29)
        for text, (own,) in enumerate(probabilities):
            texts[text, at] = ar.draw(own, 1 << 29, 0, text, at, int(own.argmax()))
        observer.advance(_TEXTS)
    return texts


@dataclass(frozen=True, eq=False)
class _Watched(Matrix):
    """Keeps its inputs. Each token's are scaled to a like peak, so that no token drowns the others."""

    inputs: list[Ints] = field(default_factory=list)

    def product(self, prepared: Vector) -> Vector:
        self.inputs.append(prepared.values)
        return super().product(prepared)


def _inputs(stages: Sequence[StageSpec], texts: Ints) -> Iterator[dict[str, Ints]]:
    """Of each matrix, for each stage after the first. Matrices that share their inputs get one array."""
    x = stages[0].reference(None).forward(packed_ids(texts.tolist()), {})
    for stage in stages[1:-1]:
        watched = {name: _Watched(m.weights, m.scales, m.exponent) for name, m in stage.matrices.items()}
        x = replace(stage, sections={**stage.sections, **watched}).reference(None).forward(x, {})
        yield {name: matrix.inputs[0] for name, matrix in watched.items()}
    head = stages[-1].sections
    yield {"classifier": head["classifier"].prepare(ReferenceNorm(head["norm"]).forward(x)).values}
