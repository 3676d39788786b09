"""Reads a deployed classifier, and what it has learned."""

import json
import struct
from array import array

from flock import stages
from flock.deployed import FOLDER, KERNELS
from flockcore import const
from flockcore.adapters import ADAPTER_START, RANK, is_sealed, masters_of
from flockcore.learned import ADAPTER_LAYOUT, ADAPTER_MAGIC, ROWS_LAYOUT, ROWS_MAGIC

if False:
    from typing import Any

    from flock.learner import Network

_VERSION = const(1)
_ENOENT = const(2)


def description() -> "Any":
    try:
        with open(FOLDER + "model.json") as file:
            about = json.load(file)
    except OSError:
        raise OSError("no model is on this board; run `espflock deploy MODEL`") from None
    if about["version"] != _VERSION or about["kind"] != "classifier":
        raise ValueError("this is another kind of model; run `espflock deploy MODEL`")
    return about


def refuse(index: "int | None") -> None:
    """A sample whose value at that index is at fault, or with None, its length."""
    names = description()["inputs"]
    if index is None:
        raise ValueError("a sample has %d values: %s" % (len(names), ", ".join(names)))
    raise ValueError(names[index] + " is not a finite number")


def load(rows: "Any", make_rows: "Any") -> "tuple[Any, Any, Any]":
    """The description, the windows for `predict` and for `learn` if it takes raw samples, and the learner.

    That learns from `rows`, if another model has opened them.
    """
    if KERNELS["failed_kernels"]:
        raise RuntimeError("kernels give wrong answers; run `espflock deploy` again")
    about = description()
    about["inputs"] = len(about["inputs"])  # their names would split the heap
    shifts, offsets, factors = about["scaling"]
    about["scaling"] = array("h", shifts), tuple(offsets), array("h", factors)  # lists take twice the room
    features: Any = ()
    if about["window"]:  # first, since their rings are the longest objects
        from flock.features import Features

        features = [Features(about["window"]), Features(about["window"])]
    files = [(FOLDER + weights, FOLDER + adapter) for weights, adapter in about["stages"]]
    loaded = stages.load(files, 1, 1, 1, True, bool, False, about.pop("held", ()))
    from flock import learner  # only now, so that it fills the gaps that the loader leaves

    network = learner.Network(loaded)
    start = struct.calcsize(ROWS_LAYOUT)
    rows = rows or make_rows(about["learned"], network.classes, network.features, about["room"], start)
    return (
        about,
        features,
        learner.Learner(network, rows, about["stand_ins"] and FOLDER + about["stand_ins"]),
    )


def restore(learned: "Any", blobs: "list[bytearray]", aside: "list[Any]") -> "int | None":
    """Counts the rows, and reads the adapter in use into `blobs`. Gives the rows that it was tuned on.

    None for a new deployment, or a file that has gone bad.
    """
    learned.close()
    for label in range(len(learned.counts)):
        (magic, learned.given[label]), size = _beginning(learned.path(label), ROWS_LAYOUT)
        if size is not None and (size < 0 or size % learned.size or magic != ROWS_MAGIC):
            raise ValueError("damaged rows; delete " + learned.path(label))
        learned.counts[label] = (size or 0) // learned.size
    path = learned.folder + "/adapter"
    (magic, _, tuned), _ = _beginning(path, ADAPTER_LAYOUT)
    if magic != ADAPTER_MAGIC:
        return None
    with open(path, "rb") as file:
        file.seek(struct.calcsize(ADAPTER_LAYOUT))
        for own, blob in zip(blobs * 2, aside * 2):
            if (
                file.readinto(blob) != len(own)
                or own[:ADAPTER_START] != blob[:ADAPTER_START]
                or not is_sealed(blob)
            ):
                return None
        file.seek(struct.calcsize(ADAPTER_LAYOUT))
        for blob in blobs:
            file.readinto(blob)
    return int(tuned)


def _beginning(path: str, layout: str) -> "tuple[Any, int | None]":
    """The header's fields, and the bytes that follow them. A missing or empty file has zeros, and None."""
    header, size = bytearray(struct.calcsize(layout)), 0
    try:
        with open(path, "rb") as file:
            file.readinto(header)
            size = file.seek(0, 2)
    except OSError as error:
        if error.args[0] != _ENOENT:
            raise
    return struct.unpack(layout, header), size - len(header) if size else None


def read_deployed(blobs: "list[bytearray]") -> None:
    """The adapter that came with the model."""
    for blob, (_, key) in zip(blobs, description()["stages"]):
        with open(FOLDER + key, "rb") as file:
            file.readinto(blob)


def read_base(blobs: "list[bytearray]", network: "Network") -> None:
    """That adapter with zeros for B, so that it changes nothing."""
    read_deployed(blobs)
    for stage, blob in zip(network.stages, blobs):
        b = masters_of(blob)[-2 * blob[RANK] * stage.inner :]
        for at in range(len(b)):
            b[at] = at % 2 * 0x80
