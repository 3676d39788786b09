"""Runs on a bare interpreter under callgrind, which closes a count at each `mkdir`."""

import json
import os

from flock import stages
from flock.stages import BACKWARD, FORWARD, Chain, Chunk


class Sampling:
    def __init__(self, temperature: int) -> None:
        self.temperature = temperature
        self.seed = self.number = self.limit = 0


def run(
    name: str, files: "list[tuple[str, str | None]]", training: bool, tokens: int, temperature: int
) -> None:
    loaded = stages.load(files, tokens, 1, 1, training, bool, True)  # as on a board with PSRAM
    chain, (token,) = Chain(dict(enumerate(loaded))), loaded[0].scratch.tokens
    chunk = Chunk(bytearray(loaded[0].out_bytes), [token], False)
    chunk.weight, chunk.sampling = 256, None if training else Sampling(temperature)
    os.mkdir(name + " begins")
    for count in range(tokens * (1 + training)):  # in training, they then come back
        chunk.keep = count >= tokens
        chunk.scored = chunk.tokens if chunk.keep == training else ()
        chunk.x[0] = token.position = token.target = 2 * tokens - 1 - count if chunk.keep else count
        chunk.x[1] = chain.index = 0
        while not chain.run(chunk, FORWARD):
            pass
        chain.index -= 1
        while chunk.keep and not chain.run(chunk, BACKWARD):
            pass
    os.mkdir(name + " ends")


with open("runs.json") as file:
    for arguments in json.load(file):
        run(*arguments)
