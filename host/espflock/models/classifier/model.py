"""A classifier in float, its file, and its stages in integers."""

import dataclasses
import functools
import hashlib
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from espflock.errors import UserError
from espflock.files import write_whole
from espflock.models.adapter import Adapter
from espflock.models.classifier.rows import IntegerRows, Scaling, spreads_of
from espflock.models.classifier.windowing import Windowing
from espflock.models.model import Model
from espflock.models.stages import dense
from espflock.models.stages.matrix import MAX_WEIGHT, MAX_WIDTH, Layout
from espflock.models.stages.norm import LOG2_E
from flockcore.formats import Header

Floats = NDArray[np.float32]

MAX_CLASSES = 255

_FORMAT = "espflock-classifier"
_VERSION = "1"
_MARK = f'"{_FORMAT}"'.encode()
_MAX_HEADER = 1 << 22
_CURE = "Give a file that `espflock pretrain` wrote."


@dataclass(frozen=True, eq=False)
class Classifier:
    name: str  # no part of the file or the hash: a loaded model is named after its file
    weights: tuple[Floats, ...] = field(repr=False)  # (outputs, inputs), with ReLU between layers
    biases: tuple[Floats, ...] = field(repr=False)
    mean: NDArray[np.float64] = field(repr=False)  # an input is (value - mean) / deviation
    deviation: NDArray[np.float64] = field(repr=False)
    features: tuple[str, ...]
    labels: tuple[str, ...]
    label_column: str = "label"
    group_column: str | None = None
    window: Windowing | None = None  # with one, features are its integer counts
    # Of the scaled inputs: (labels, features) and (labels, features, features), perhaps singular.
    class_means: Floats | None = field(default=None, repr=False)
    class_covariances: Floats | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        """Raises ValueError for parts that do not fit together."""
        for name in ("weights", "biases"):
            object.__setattr__(self, name, tuple(_frozen(each, np.float32) for each in getattr(self, name)))
        for name in ("mean", "deviation"):
            object.__setattr__(self, name, _frozen(getattr(self, name), np.float64))
        for name in ("class_means", "class_covariances"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _frozen(getattr(self, name), np.float32))
        for name in ("features", "labels"):
            object.__setattr__(self, name, names := tuple(getattr(self, name)))
            if not all(isinstance(each, str) for each in names) or len(set(names)) != len(names):
                raise ValueError(f"the {name} are not distinct texts")
        self._check_shapes()

    def _check_shapes(self) -> None:
        inputs, classes = len(self.features), len(self.labels)
        sizes = (inputs, *(bias.size for bias in self.biases[:-1]), classes)
        if (
            [each.shape for each in self.weights] != list(zip(sizes[1:], sizes[:-1], strict=True))
            or [each.shape for each in self.biases] != [(size,) for size in sizes[1:]]
            or not self.mean.shape == self.deviation.shape == (inputs,)
            or (np.shape(self.class_means), np.shape(self.class_covariances))  # type: ignore[arg-type]
            not in (((), ()), ((classes, inputs), (classes, inputs, inputs)))
            or (self.window and self.window.features != self.features)
        ):
            raise ValueError(f"the layers do not lead from {inputs} features to {classes} labels")
        if not (self.deviation > 0).all():
            raise ValueError("a deviation is not above 0")

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the input and of each layer's output."""
        return (len(self.features), *map(len, self.biases))

    @functools.cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256(self._description().encode())
        for name, values in sorted(self._tensors().items()):
            digest.update(name.encode() + values.astype(values.dtype.newbyteorder("<")).tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def scaling(self) -> Scaling:
        return Scaling.of(self.mean, self.deviation)

    @functools.cached_property
    def spreads(self) -> NDArray[np.int64]:
        return spreads_of(self)

    def encode(self, values: ArrayLike, labels: ArrayLike) -> IntegerRows:
        """From unscaled features, and the index of each row's class."""
        classes = np.asarray(labels, np.int64)
        counts = np.bincount(classes, minlength=len(self.labels))
        return IntegerRows(
            self.scaling.apply(values)[np.argsort(classes, kind="stable")], tuple(counts.tolist())
        )

    def stand_ins_blob(self) -> bytes:
        """A rows file whose values are offset by 32768."""
        classes, each, features = self.spreads.shape
        return IntegerRows(self.spreads.reshape(-1, features) + 32768, (each,) * classes).blob()

    def scaled(self, rows: ArrayLike) -> NDArray[np.float64]:
        return (np.asarray(rows, np.float64) - self.mean) / self.deviation

    def logits(self, rows: ArrayLike) -> NDArray[np.float64]:
        """(n, labels), for unscaled values of shape (n, features)."""
        values: NDArray[Any] = self.scaled(rows)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (np.maximum(values, 0) if layer else values) @ weight.T + bias
        return values

    def merged(self, adapter: Adapter) -> "Classifier":
        """With B A added to each layer. The last one's adapter acts on logits of base 2."""
        weights = []
        for stage in (stage for stage in adapter.model.stages if isinstance(stage, dense.Spec)):
            a, b = adapter.factors(stage, "dense")
            change = b @ a * (math.log(2) if stage.is_last else 1)
            weights.append((self.weights[stage.layer] + change).astype(np.float32))
        return dataclasses.replace(self, weights=tuple(weights))

    def _tensors(self) -> dict[str, NDArray[Any]]:
        tensors: dict[str, NDArray[Any] | None] = {
            name: getattr(self, name) for name in ("mean", "deviation", "class_means", "class_covariances")
        }
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            tensors |= {f"weight.{layer}": weight, f"bias.{layer}": bias}
        return {name: values for name, values in tensors.items() if values is not None}

    def _description(self) -> str:
        names = {name: getattr(self, name) for name in ("features", "labels", "label_column", "group_column")}
        return json.dumps(names | {"window": self.window and dataclasses.asdict(self.window)})

    def save(self, path: Path | str) -> None:
        metadata = {
            "format": _FORMAT,
            "version": _VERSION,
            "description": self._description(),
            "sha256": self.sha256,
        }
        write_whole(Path(path), safetensors.numpy.save(self._tensors(), metadata))

    @classmethod
    def load(cls, path: Path | str) -> "Classifier":
        if not os.path.isfile(path):
            raise UserError(f"There is no file {path}. {_CURE}")
        if not is_classifier(path):
            raise UserError(f"{path} is not an espflock classifier. {_CURE}")
        damaged = UserError(f"{path} is damaged or cut short. Copy it again, or pretrain again.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata()
                if metadata["version"] != _VERSION:
                    raise UserError(f"{path} is in a newer classifier format. Upgrade espflock.")
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            model = cls._of(Path(path).stem, tensors, json.loads(metadata["description"]))
            if model.sha256 != metadata["sha256"]:
                raise damaged
        except (OSError, safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError):
            raise damaged from None
        return model

    @classmethod
    def _of(cls, name: str, tensors: dict[str, Any], description: dict[str, Any]) -> "Classifier":
        layers = range(sum(key.startswith("weight.") for key in tensors))
        weights = tuple(tensors.pop(f"weight.{layer}") for layer in layers)
        biases = tuple(tensors.pop(f"bias.{layer}") for layer in layers)
        if window := description["window"]:
            lists = {key: tuple(window[key]) for key in ("channels", "shifts", "centres")}
            description["window"] = Windowing(**window | lists)
        return cls(name, weights, biases, **tensors, **description)


ClassifierModel = Model[Classifier]


def quantise_classifier(model: Classifier) -> ClassifierModel:
    if len(model.labels) > MAX_CLASSES or max(model.sizes) > MAX_WIDTH:
        raise UserError(
            f"{model.name} has layers of {', '.join(map(str, model.sizes))}. Boards take up to {MAX_WIDTH} "
            f"in a layer and {MAX_CLASSES} labels. Pretrain a smaller model."
        )
    if max(np.abs(values).max() for values in (*model.weights, *model.biases)) > MAX_WEIGHT:
        raise UserError(f"{model.name} holds a weight beyond {MAX_WEIGHT:.0f}. Pretrain it on scaled inputs.")
    stages = []
    for layer, (weights, bias) in enumerate(zip(model.weights, model.biases, strict=True)):
        factor = LOG2_E if (is_last := layer == len(model.weights) - 1) else 1.0
        sections = {"dense": Layout.quantise(weights, factor), "bias": dense.quantise_bias(bias, factor)}
        stages.append(
            dense.Spec(Header("dense", False, *weights.shape[::-1]), layer, sections, is_last=is_last)
        )
    return Model(model.name, model.sha256, tuple(stages), model)


def is_classifier(path: Path | str) -> bool:
    """By the file's header, whatever its name. Also true of one that is cut short after that."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            size = int.from_bytes(file.read(8), "little")
            return size <= _MAX_HEADER and _MARK in file.read(size)
    except OSError:
        return False


def _frozen(values: ArrayLike, kind: type[np.floating[Any]]) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        copy = np.array(values, kind, order="C")
    if not np.isfinite(copy).all():
        raise ValueError("a value is not a finite number")
    copy.flags.writeable = False
    return copy
