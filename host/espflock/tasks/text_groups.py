"""Text as clients' corpora: by a field of its records, by its files, or dealt out evenly."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from espflock.data.corpus import Corpus, CorpusReader, balanced, without_others
from espflock.data.examples import Example
from espflock.data.grids import name_key
from espflock.data.labels import spellings
from espflock.data.rows import natural
from espflock.errors import UserError

_MOST_HELD_OUT = 2048  # tokens of all groups together, since one board scores them


def read(paths: Sequence[Path], reader: CorpusReader, most: int) -> dict[str, Corpus]:
    """Each of several paths is a group. One path is divided by the reader's key, or else by its files."""
    titles = _titles(paths)
    names: list[str] = []  # of each example's group

    def examples() -> Iterator[Example]:
        for title, path in zip(titles, paths, strict=True):
            before = len(names)
            for example in reader.examples(path):
                by_file = example.file.relative_to(path).as_posix() if path.is_dir() else path.name
                own = _group_of(example, reader.group) if reader.group else by_file
                names.append(title if len(paths) > 1 else own)
                yield example
            if len(names) == before:
                reader.corpus_of(str(path), [])  # which says why

    whole = reader.corpus_of(", ".join(map(str, paths)), examples())
    usual = spellings(names) if reader.group else {name: name for name in names}
    ordered = titles if len(paths) > 1 else sorted(set(usual.values()), key=natural)
    groups = {name: number for number, name in enumerate(ordered)}
    if len(groups) > most:
        raise UserError(f"There are {len(groups):,} groups, and the limit is {most:,}. Merge some.")
    if merged := [f"`{name}` as `{to}`" for name, to in usual.items() if name != to]:
        reader.note(f"{len(merged):,} spelling(s) of a group count as the usual one, such as {merged[0]}.")
    parts = zip(groups, whole.split([groups[usual[name]] for name in names]), strict=True)
    return {name: part for name, part in parts if part}  # a group's only pair may be too long


def balance(groups: Mapping[str, Corpus], alone: bool, note: Callable[[str], None]) -> dict[str, Corpus]:
    """The weights of clients that learn `alone` have nothing to do with one another."""
    together = [[each] for each in groups.values()] if alone else [[*groups.values()]]
    return dict(zip(groups, (part for each in together for part in balanced(each, note)), strict=True))


def _titles(paths: Sequence[Path]) -> list[str]:
    """As brief as tells them apart."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("The same text is given twice. Give each once.")
    stems = [path.stem for path in paths]
    return stems if len(set(stems)) == len(stems) else [path.as_posix() for path in paths]


def _group_of(example: Example, field: str) -> str:
    value = example.fields.get(name_key(field))
    name = f"{value:.17g}" if isinstance(value, float) else value
    if not (isinstance(name, str) and name.strip()):
        cure = "Give every record one" if example.fields else "Use JSONL or a table with that field"
        raise UserError(
            f"{example.place}: there is no name or number under `{field}`.\n{cure}, or leave --group out."
        )
    return name.strip()


def hold_out(
    groups: Mapping[str, Corpus], seed: int, note: Callable[[str], None] = lambda _: None
) -> tuple[dict[str, Corpus], dict[str, Corpus]]:
    """A part of each group that can spare one. Nothing that is held out has a copy in another group."""
    training, held_out = dict(groups), {}
    refusal, unused = None, 0
    for name, corpus in groups.items():
        try:
            training[name], held = corpus.hold_out(seed)
        except UserError as error:
            refusal = error
            continue
        held_out[name] = held[: max(len(held) * _MOST_HELD_OUT // len(groups) // held.targets, 1)]
        unused += held.targets - held_out[name].targets
    if refusal and not held_out:
        raise refusal
    if unused:
        note(
            f"{unused:,} held-out tokens are neither scored nor learned, because about {_MOST_HELD_OUT:,} "
            "are enough to score all groups."
        )
    rest = without_others([*training.values()], [held_out.get(name, groups[name][:0]) for name in groups])
    return dict(zip(groups, rest, strict=True)), held_out
