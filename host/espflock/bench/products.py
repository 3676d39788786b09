"""Instructions a multiply-accumulate, over all of one token's products with the base matrices.

Run `python -m espflock.bench.products MODEL`. Preparing the inputs, padding and the row scales are counted.
"""

from dataclasses import dataclass

import click
import numpy as np

from espflock.bench.emulator import ARCHITECTURES, EmulatedModule
from espflock.errors import RunError, UserError
from espflock.locations import shipped
from espflock.models import quantise
from espflock.models.catalog import load_model
from espflock.models.quantise import Matrix, QuantisedModel, input_bits
from espflock.models.reference import arithmetic
from espflock.models.reference.arithmetic import Ints, Vector
from flockcore.shard import padded, piece_rows


@dataclass(frozen=True)
class PerMac:
    forward: float
    backward: float


def count_products(model: QuantisedModel, architecture: str) -> PerMac:
    """Each result is checked against the reference. One layer stands for all, as only their data differ."""
    embedding, attention, feedforward, *_, head = model.stages
    assert isinstance(embedding, quantise.Embedding) and isinstance(attention, quantise.Attention)
    assert isinstance(feedforward, quantise.FeedForward) and isinstance(head, quantise.Head)
    layers, classifier = model.shape.layers, head.classifier or embedding.table
    # Matrices that share an input, and how often a token multiplies by them.
    forward = [
        ((attention.q, attention.k, attention.v), layers),
        ((attention.o,), layers),
        ((feedforward.gate, feedforward.up), layers),
        ((feedforward.down,), layers),
        ((classifier,), 1),
    ]
    backward = [
        (matrix, layers) for matrix in (attention.o, feedforward.gate, feedforward.up, feedforward.down)
    ]
    backward += [(attention.q, layers - 1), (classifier, 1)]

    kernels = EmulatedModule(shipped("firmware") / "flock" / "kernels" / "products.py", architecture)
    return PerMac(
        sum(times * _forward(kernels, group) for group, times in forward)
        / sum(times * matrix.weights.size for group, times in forward for matrix in group),
        sum(times * _backward(kernels, matrix) for matrix, times in backward)
        / sum(times * matrix.weights.size for matrix, times in backward),
    )


def _forward(kernels: EmulatedModule, matrices: tuple[Matrix, ...]) -> int:
    columns = matrices[0].weights.shape[1]
    x, ratios, bits = _noise(columns), np.zeros(padded(columns) + 2, np.int32), input_bits(columns)
    count = kernels.count("prepare", columns, bits, x.values.astype(np.int32), 0, ratios)[1]
    for matrix in matrices:
        out = np.zeros(len(matrix.weights), np.int32)
        for piece, row, last in _pieces(matrix):
            count += kernels.count("product", piece, ratios, out, matrix.scales, row, last, padded(columns))[
                1
            ]
        _check(kernels, out.astype(np.int64), arithmetic.product(matrix, arithmetic.prepare(x, bits)))
    return count


def _backward(kernels: EmulatedModule, matrix: Matrix) -> int:
    rows, columns = matrix.weights.shape
    slope, ratios, bits = _noise(rows), np.zeros(padded(rows) + 2, np.int32), input_bits(rows)
    count = kernels.count("prepare", rows, bits, slope.values.astype(np.int32), matrix.scales, ratios)[1]
    out = np.zeros(padded(columns), np.int32)
    for piece, row, last in _pieces(matrix):
        count += kernels.count("transposed", piece, ratios, out, row, last, padded(columns))[1]
    _check(kernels, out[:columns].astype(np.int64), arithmetic.transposed(matrix, slope, bits))
    return count


def _noise(count: int) -> Vector:
    return Vector(np.random.default_rng(count).integers(-(1 << 24), 1 << 24, count), np.array([0]))


def _pieces(matrix: Matrix) -> list[tuple[bytes, int, int]]:
    (rows, columns), panels = matrix.weights.shape, matrix.panels()
    step = piece_rows(columns)
    return [
        (panels[row // 16 : (row + step) // 16].tobytes(), row, min(row + step, rows))
        for row in range(0, rows, step)
    ]


def _check(kernels: EmulatedModule, result: Ints, expected: Vector) -> None:
    if not np.array_equal(result, expected.values):
        raise RunError(f"A product on {kernels.architecture} differs from the reference.")


@click.command(help=__doc__)
@click.argument("model")
def main(model: str) -> None:
    try:
        quantised = quantise.quantise(load_model(model).llama)
        for architecture in ARCHITECTURES:
            per_mac = count_products(quantised, architecture)
            click.echo(
                f"{architecture}: {per_mac.forward:.2f} forward, {per_mac.backward:.2f} backward (emulated)"
            )
    except UserError as error:
        raise click.UsageError(str(error)) from None
    except RunError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
