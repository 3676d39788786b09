"""Attention whose four matrices each add a bias, as Qwen2's do. No adapter changes a bias."""

from flock.kernels.vectors import copy, pack
from flock.stages import attention
from flock.stages.attention import Attention
from flock.stages.records import int16

if False:
    from collections.abc import Sequence

    from flock.stages.chunk import Chunk
    from flock.stages.limits import Limits
    from flock.stages.loader import Reader
    from flock.stages.matrix import Matrix
    from flock.stages.token import Token
    from flockcore.formats import Buffer, Header


class BiasedAttention(Attention):
    biases: "Sequence[Buffer]"  # packed

    def projected(self, chunk: "Chunk", matrix: "Matrix") -> "Sequence[Token]":
        for token in matrix.product(chunk.tokens):
            self.add_bias(token, matrix)
        return chunk.tokens

    def add_bias(self, token: "Token", matrix: "Matrix"):
        q, k, v, o = self.biases
        bias = q if matrix is self.q else k if matrix is self.k else v if matrix is self.v else o
        copy(matrix.rows + 1, bias, self.chunk.vectors[0])
        pack(matrix.rows, token.exponent, token.out, self.chunk.vectors[0], True)  # for the wide sum
        token.exponent = max(token.exponent + 1, int16(bias)[matrix.rows] - 15)


def needs(header: "Header", limits: "Limits") -> "tuple[int, ...]":
    return (2,) + attention.needs(header, limits)[1:]


def read(reader: "Reader", limits: "Limits", *o_shape: int) -> BiasedAttention:
    stage: BiasedAttention = attention.read(reader, limits, *o_shape, kind=BiasedAttention)
    stage.biases = [reader.take(2 * matrix.rows + 2) for matrix in (stage.q, stage.k, stage.v, stage.o)]
    stage.key_exponent = reader.header.key_exponent  # which has room for an adapter
    return stage
