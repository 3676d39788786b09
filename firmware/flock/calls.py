"""What the host can ask of a board that serves."""

import gc

import machine

from flock import borrow
from flock.answers import Answers
from flock.jobs import Text, Window
from flock.memory import free_bytes
from flock.pipeline import Shard
from flock.stages import load as load_stages
from flockcore import const, messages

if False:
    from typing import Any

_JOBS = const(("score", "train", "generate"))  # these answer when they finish
_CHECKUP_CALLS = const(("kernels", "probe"))


class Calls(Answers):
    CALLS = Answers.CALLS + ("adapter", "restart")

    def run_other(self, name: str, arguments: "list[Any]") -> None:
        node = self.node
        if name in _JOBS:
            (Text if name == "generate" else Window)(self.current_shard(), *arguments)
            return
        if name in _CHECKUP_CALLS:
            result = getattr(borrow("flock.checkup"), name)(node, *arguments)
        elif name == "limit":
            result = borrow("flock.power").limit(node, *arguments)
        else:
            raise ValueError("no such call", name)
        node.answer(node.caller, messages.REPLY, result)

    def restart(self) -> None:
        machine.reset()

    def load(
        self,
        held: "list[list[Any]]",
        owners: "list[int]",
        context: int,
        in_flight: int,
        streams: int,
        training: bool,
        fast: bool,
        mode: str = "",
        *settings: object,
    ) -> None:
        """`held` lists each stage's number, its weights' key, and its adapter's key or None."""
        self.release()
        node = self.node
        if node.about["failed_kernels"]:
            raise ValueError("kernels failed their check", node.about["failed_kernels"])
        kind = borrow("flock.modes." + mode).Shard if mode else Shard
        try:
            loaded = load_stages(
                borrow("flock.storage").files_of(held), context, in_flight, streams, training
            )
        except ValueError:  # a file has gone bad on flash; once it is gone, the host sends it again
            borrow("flock.storage").discard(held)
            raise
        borrow("flockcore.shard")  # which only the loader needed
        gc.collect()
        if free_bytes() < 0:
            raise MemoryError("the shard leaves the radio too little")
        stages = dict(zip([entry[0] for entry in held], loaded))
        self.serve(kind(node, stages, owners, in_flight, streams, *settings), fast)

    def adapter(self, stage: int, start: int, size: int, blob: "int | None") -> bytes:
        """A piece of one of the stage's blobs, or with None, of its checkpoint."""
        shard = self.current_shard()
        if blob is not None:
            return bytes(memoryview(shard.stages[stage].sealed(blob))[start : start + size])
        shard.save()
        with open(shard.path_of(stage), "rb") as file:
            file.seek(start)
            piece: bytes = file.read(size)
            return piece
