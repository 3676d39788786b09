"""Runs on a bare interpreter under callgrind, which closes a count at each `mkdir`."""

import json
import os

from flock import stages


def run(
    name: str, files: "list[tuple[str, str | None]]", training: bool, tokens: int, temperature: int
) -> None:
    loaded = stages.load(files, tokens, 1, 1, training)
    embedding, middle, head = loaded[0], loaded[1:-1], loaded[-1]
    backwards = middle[::-1]
    x = bytearray(2 * embedding.dim + 2)
    os.mkdir(name + " begins")
    for position in range(tokens):
        embedding.embed(x, position)
        for stage in middle:
            stage.forward(x, position, 0)
        if training:
            head.score(x, position, 256)
            for stage in backwards:
                stage.backward(x, position)
        else:
            head.sample(x, temperature, 0, 0, position)
    os.mkdir(name + " ends")


stages.roomy = True  # as on a board with PSRAM
with open("runs.json") as file:
    for arguments in json.load(file):
        run(*arguments)
