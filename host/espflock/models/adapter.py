"""A whole model's MicroLoRA masters: as the boards hold them, and as a file."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from espflock.defaults import PROJECTIONS, TARGETS
from espflock.errors import UserError
from espflock.files import explained, write_whole
from espflock.models.lexicon import Lexicon
from espflock.models.llama import Block, Llama
from espflock.template import Template
from flockcore import formats
from flockcore.adapters import masters_of

if TYPE_CHECKING:
    from espflock.models.model import Model
    from espflock.models.stages.spec import StageSpec

MAX_RANK = formats.MAX_RANK
MASTER_ONE = 1 << 14
MASTER_LIMIT = 32512
BASE_KEYS = ("base_model", "base_bits", "base_tokenizer", "trust_tokenizer")

_FORMAT = "espflock-adapter"
_PLAIN, _EXTENDED = "1", "2"  # versions. A reader of the first knows no template, and no k or v.

Masters = NDArray[np.int16]


def check_rank(rank: int) -> None:
    if not 1 <= rank <= MAX_RANK:
        raise UserError(f"The rank is {rank}. Choose one from 1 to {MAX_RANK}.")


def metadata_of(path: Path | str) -> dict[str, str]:
    """Empty if it is no safetensors file."""
    with (
        contextlib.suppress(OSError, safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as file,
    ):
        return file.metadata() or {}
    return {}


def is_adapter(path: Path | str) -> bool:
    return os.path.isfile(path) and metadata_of(path).get("format") == _FORMAT


def check_output(path: Path | str) -> None:
    """An adapter may replace another, and no other file."""
    if os.path.exists(path) and not is_adapter(path):
        raise UserError(f"{path} exists and is no adapter, so it is left alone. Give another output.")
    with explained(path):
        tempfile.TemporaryFile(dir=Path(path).parent).close()


def check_targets(targets: str | Iterable[str]) -> tuple[str, ...]:
    """In their usual order. PEFT's names are understood too."""
    names = targets.split(",") if isinstance(targets, str) else targets
    chosen = {name.strip().lower().removesuffix("_proj") for name in names}
    if not chosen or chosen - set(PROJECTIONS):
        raise UserError(f"--targets is '{','.join(sorted(chosen))}'. Choose from {', '.join(PROJECTIONS)}.")
    return tuple(name for name in PROJECTIONS if name in chosen)


def _shapes(model: "Model", rank: int, targets: Collection[str]) -> dict[str, tuple[int, int]]:
    return dict(pair for stage in model.stages for pair in stage.tensor_shapes(rank, targets).items())


def _targets_in(model: "Model", names: Collection[str]) -> tuple[str, ...]:
    held = (name for stage in model.stages for name in stage.adapted if stage.tensor_names(name)[0] in names)
    return tuple(dict.fromkeys(held))


def _turned(name: str, values: NDArray[Any]) -> NDArray[Any]:
    """Between a tensor and the `rank` rows that a board holds: A, or the transpose of B."""
    return values if name.endswith("A") else values.T


def stored_rows(rows: NDArray[np.integer[Any]]) -> bytes:
    return (rows.astype(np.int32) + 32768).astype("<u2").tobytes()


@dataclass(frozen=True)
class Prior:
    """What elastic weight consolidation pulls masters back to, and how much each of them matters."""

    adapter: "Adapter"
    importance: "Adapter"


@dataclass(frozen=True, eq=False)
class Adapter:
    model: "Model" = field(repr=False)
    rank: int
    masters: Mapping[str, Masters] = field(repr=False)  # Q14, by `StageSpec.tensor_names`.
    prior: Prior | None = field(default=None, repr=False)  # For training; no part of the file or the hash.
    template: Template | None = None  # If it answers questions. In the file, but not in the hash.
    lexicon: Lexicon | None = None  # Likewise, for the confidence of its answers.
    base: Mapping[str, str] = field(default_factory=dict)  # Metadata that name the model, from `tasks.bases`.

    def __post_init__(self) -> None:
        copies = {name: np.array(values, np.int16, order="C") for name, values in self.masters.items()}
        for values in copies.values():
            values.flags.writeable = False
        object.__setattr__(self, "masters", MappingProxyType(copies))

    @classmethod
    def fresh(cls, model: "Model", rank: int, seed: int, targets: Iterable[str] = TARGETS) -> "Adapter":
        """A is uniform within 1/8, drawn from a hash so that no library's generator matters. B is zero.

        `targets` are those of a language model. Every layer of a classifier is adapted.
        """
        check_rank(rank)
        masters = {}
        for name, shape in _shapes(model, rank, check_targets(targets)).items():
            noise = hashlib.shake_256(f"{seed} {name}".encode()).digest(2 * shape[0] * shape[1])
            values = np.frombuffer(noise, "<i2").reshape(shape) >> 4
            masters[name] = values if name.endswith("A") else np.zeros_like(values)
        return cls(model, rank, masters)

    def with_prior(self, to: "Adapter", importance: "Adapter | None" = None) -> "Adapter":
        """Without `importance`, none is measured yet."""
        zeros = {name: np.zeros_like(values) for name, values in self.masters.items()}
        return replace(self, prior=Prior(to, importance or Adapter(self.model, self.rank, zeros)))

    @functools.cached_property
    def targets(self) -> tuple[str, ...]:
        return _targets_in(self.model, self.masters)

    @property
    def base_sha256(self) -> str:
        return self.model.sha256

    @property
    def sha256(self) -> str:
        """Of the base model's hash, the rank and the masters, whatever format holds them."""
        digest = hashlib.sha256(f"{self.base_sha256} {self.rank}".encode())
        for name in sorted(self.masters):
            digest.update(name.encode() + self.masters[name].astype("<i2").tobytes())
        return digest.hexdigest()

    def rows(self, name: str) -> NDArray[np.int64]:
        return _turned(name, self.masters[name].astype(np.int64))

    def with_rows(self, rows: Mapping[str, NDArray[Any]]) -> "Adapter":
        """With those factors in place of its own, and no prior."""
        masters = {name: _turned(name, values) for name, values in rows.items()}
        return replace(self, masters={**self.masters, **masters}, prior=None)

    def with_masters_of(self, other: "Adapter") -> "Adapter":
        return replace(other, template=self.template, lexicon=self.lexicon, base=self.base)

    def blob(self, stage_index: int) -> bytes | None:
        stage = self.model.stages[stage_index]
        if not (names := stage.tensor_shapes(self.rank, self.targets)):
            return None
        data = formats.adapter_header(stage.kind, self.rank, stage.omitted(self.targets))
        data += b"".join(stored_rows(self.rows(name)) for name in names)
        return data + formats.checksum(data)

    def board_file(self, stage_index: int) -> bytes | None:
        parts = (self, self.prior.adapter, self.prior.importance) if self.prior else (self,)
        return b"".join(part.blob(stage_index) or b"" for part in parts) or None

    def with_blobs(self, blobs: Mapping[int, bytes]) -> "Adapter":
        """Raises ValueError for a blob that is damaged, or not of its stage's kind and this rank."""
        rows = {}
        for index, blob in blobs.items():
            stage = self.model.stages[index]
            own = self.rank, stage.omitted(self.targets)
            if not stage.adapted or formats.check_adapter(blob, stage.kind, stage.adapted_layouts) != own:
                raise ValueError(f"not an adapter of rank {self.rank} for {stage.name}")
            rest = np.frombuffer(masters_of(blob), "<u2").astype(np.int32) - 32768
            if np.abs(rest).max() > MASTER_LIMIT:
                raise ValueError(f"the adapter for {stage.name} holds a value out of range")
            for name, shape in stage.tensor_shapes(self.rank, self.targets).items():
                values, rest = np.split(rest, [shape[0] * shape[1]])
                rows[name] = values.reshape(self.rank, -1)
        return replace(self.with_rows(rows), prior=self.prior)

    def factors(self, stage: "StageSpec", matrix: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """A and B, so that B A is what it adds to that matrix of the float model."""
        a, b = (self.masters[name] / MASTER_ONE for name in stage.tensor_names(matrix))
        return a, b / stage.gain(matrix)

    def merged(self, llama: Llama) -> Llama:
        """The float model with B A added to each adapted matrix."""

        def tuned(layer: int, block: Block) -> Block:
            matrices = {}
            for stage in (stage for stage in self.model.stages if stage.layer == layer):
                for matrix in stage.targeted(self.targets):
                    a, b = self.factors(stage, matrix)
                    matrices[matrix] = (getattr(block, matrix) + b @ a).astype(np.float32)
            return replace(block, **matrices)

        return llama.with_blocks(tuned)

    def save(self, path: Path | str, board: str | None = None) -> None:
        """`board` is the MAC of a deployed board that had it."""
        metadata = {**self.base, "format": _FORMAT, "base_sha256": self.base_sha256}
        metadata["version"] = _EXTENDED if self.template or {"k", "v"} & {*self.targets} else _PLAIN
        if self.template:
            text = json.dumps(self.template.summary())
            metadata |= {"template": text, "template_crc32": _crc32(text)}
        if self.lexicon:
            metadata |= {"lexicon": self.lexicon.text, "lexicon_crc32": _crc32(self.lexicon.text)}
        metadata |= {"sha256": self.sha256} | ({"board": board} if board else {})
        write_whole(path, safetensors.numpy.save(dict(self.masters), metadata))

    @classmethod
    def load(cls, path: Path | str, model: "Model") -> "Adapter":
        cure = "Give the adapter file that `espflock train` wrote."
        if not Path(path).is_file():
            raise UserError(f"There is no file {path}. {cure}")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise UserError(f"{path} is not an espflock adapter. {cure}")
                if metadata.get("version") not in (_PLAIN, _EXTENDED):
                    raise UserError(f"{path} is in a newer adapter format. Upgrade espflock.")
                if metadata.get("base_sha256") != model.sha256:
                    raise UserError(
                        f"{path} was trained on another base model. Use that model, or train again."
                    )
                masters = {name: file.get_tensor(name) for name in file.offset_keys()}
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error}. {cure}") from None
        except (safetensors.SafetensorError, TypeError):
            raise UserError(f"{path} is cut short, or is not an adapter. {cure}") from None
        rank = next((len(each) for name, each in masters.items() if name.endswith("A") and each.ndim), 0)
        shapes = {name: each.shape for name, each in masters.items()}
        if (
            1 <= rank <= MAX_RANK
            and shapes == _shapes(model, rank, _targets_in(model, masters))
            and all(
                v.dtype == np.int16 and abs(v.astype(int)).max() <= MASTER_LIMIT for v in masters.values()
            )
            and (adapter := cls(model, rank, masters)).sha256 == metadata.get("sha256")
        ):
            with contextlib.suppress(KeyError, ValueError):
                base = {key: metadata[key] for key in BASE_KEYS if key in metadata}
                lexicon = Lexicon(_checked(metadata, "lexicon")) if "lexicon" in metadata else None
                return replace(adapter, template=_template_in(metadata), lexicon=lexicon, base=base)
        raise UserError(
            f"{path} is damaged: its contents do not match its hash. Copy it again, or train again."
        )


def _crc32(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _checked(metadata: Mapping[str, str], key: str) -> str:
    if _crc32(metadata[key]) != metadata[key + "_crc32"]:
        raise ValueError(f"the {key} has changed")
    return metadata[key]


def _template_in(metadata: Mapping[str, str]) -> Template | None:
    if not {"template", "template_crc32"} & metadata.keys():
        return None
    return Template.of(json.loads(_checked(metadata, "template")))


def was_on_board(path: Path, mac: str) -> bool:
    """Of a file that `Adapter.load` has accepted. The first release put the MAC only in its name."""
    return not path.is_dir() and (metadata_of(path).get("board") == mac or mac.replace(":", "-") in path.name)
