"""Text as clients' corpora: by a field of its records, by its files, or dealt out evenly."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from espflock.data.corpus import Corpus, corpus_of, read_corpus
from espflock.data.encoding import Encoder
from espflock.data.examples import Example, read_examples
from espflock.data.rows import natural
from espflock.errors import UserError

_MOST_HELD_OUT = 2048  # tokens of all groups together, since one board scores them


def read_groups(path: Path, field: str | None, tokenizer: Encoder, context: int) -> dict[str, Corpus]:
    """Without a field, each file is a group."""
    groups: dict[str, list[Example]] = defaultdict(list)
    for example in read_examples(path):
        by_file = example.file.relative_to(path).as_posix() if path.is_dir() else path.name
        groups[by_file if field is None else _group_of(example, field)].append(example)
    if not groups:
        corpus_of(str(path), [], tokenizer, context)  # which says why
    return {
        name: corpus_of(str(path), groups[name], tokenizer, context) for name in sorted(groups, key=natural)
    }


def read_each(paths: Sequence[Path], tokenizer: Encoder, context: int) -> dict[str, Corpus]:
    """A group for each file or folder, named as briefly as tells them apart."""
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        names = [path.as_posix() for path in paths]
    if len(set(names)) < len(names):
        raise UserError("The same text is given twice. Give each once.")
    return {name: read_corpus(path, tokenizer, context) for name, path in zip(names, paths, strict=True)}


def _group_of(example: Example, field: str) -> str:
    value = example.fields.get(field.strip().lower())
    name = f"{value:.17g}" if isinstance(value, float) else value
    if not (isinstance(name, str) and name.strip()):
        cure = "Give every record one" if example.fields else "Use JSONL or a table with that field"
        raise UserError(
            f"{example.file}, line {example.line}: there is no name or number under `{field}`.\n"
            f"{cure}, or leave --group out."
        )
    return name.strip()


def hold_out(groups: Mapping[str, Corpus], seed: int) -> tuple[dict[str, Corpus], dict[str, Corpus]]:
    """A part of each group that can spare one. Nothing that is held out has a copy in another group."""
    training, held_out = dict(groups), {}
    refusal = None
    for name, corpus in groups.items():
        try:
            training[name], held = corpus.hold_out(seed)
        except UserError as error:
            refusal = error
            continue
        held_out[name] = held[: max(len(held) * _MOST_HELD_OUT // len(groups) // held.targets, 1)]
    if refusal and not held_out:
        raise refusal
    for owner, held in held_out.items():
        training = {name: each if name == owner else each.without(held) for name, each in training.items()}
    return training, held_out
