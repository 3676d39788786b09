"""What `--help` shows: options in groups, those that a newcomer needs first, and examples at the end."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import click

Row = tuple[str, str]  # an option or a command, and its meaning


class Help(NamedTuple):
    """`groups` has the long names of options, or those of commands, by title. `SHARED` places the rest."""

    groups: Mapping[str, str]
    examples: tuple[str, ...]


_WHERE = {"Where the work runs": "--sim --port --only --reference"}  # follows a command's first group
_SELDOM_NEEDED = {
    "Placing stages": "--split",
    "Virtual boards": "--paced --faults",
    "Links": "--link --baud --topology --radio-rate",
    "Recovery": "--retries --wait --samples",
    "The model": "--bits --tokenizer --trust-tokenizer",
    "Output": "--json --help",
}
SHARED = _WHERE | _SELDOM_NEEDED

_TRAINING = {
    "The adapter": "--rank --targets --adapter --ewc",
    "Updates": "--rate --schedule --context --batch --weight-decay --clip",
    "Validation and checkpoints": "--val-every --patience --prompt --checkpoint-seconds",
}
_ROUNDS = {
    "Federated rounds": "--rounds --fraction --aggregate --cadence --anchor --max-anchor --meta-controller "
    "--checkpoint-board --evaluation-board --boards"
}
_PAIRS = {"Questions and answers": "--prompt-column --answer-column"}
_COMMON = "Common options"

# By the words that follow `espflock`.
HELP = {
    "": Help(
        {
            "Train and generate": "demo train generate chat answer eval plan",
            "Set up and check boards": "flash discover doctor monitor name blink sim",
            "Make classifiers, and run without a PC": "pretrain deploy pull",
            "Results and benchmarks": "runs report export bench",
            "Options": "--version --help",
        },
        ("demo", "train --help"),
    ),
    "demo": Help(
        {_COMMON: "--model --tokens --epochs --preset --seed"} | _TRAINING | _ROUNDS,
        ("demo", "demo text", "demo sensors --reference"),
    ),
    "train": Help(
        {_COMMON: "--tokens --epochs --val --preset --seed --resume"}
        | _PAIRS
        | _TRAINING
        | {"Modes and clients": "--mode --group --clients --replay"}
        | _ROUNDS,
        (
            "train fables my.txt --sim 6xesp32-s3",
            "train --resume runs/THE-RUN",
            "train watch.safetensors rows.csv --mode federated --group subject",
        ),
    ),
    "generate": Help(
        {
            _COMMON: "--adapter --tokens --interactive",
            "Sampling": "--temperature --top-k --top-p --repetition-penalty --stop --seed",
            "Sharing the work": "--mode --split --context",
        },
        (
            'generate fables "Once upon a time" --sim 6xesp32-s3',
            'generate runs/THE-RUN "turn on the fan"',
        ),
    ),
    "chat": Help(
        {
            _COMMON: "--system --adapter --tokens --context",
            "Sampling": "--temperature --top-k --top-p --repetition-penalty --stop --seed",
            "Sharing the work": "--mode --split",
        },
        (
            "chat HuggingFaceTB/SmolLM2-135M-Instruct --reference",
            'chat runs/THE-RUN "turn on the fan" "and the light"',
        ),
    ),
    "answer": Help(
        {_COMMON: "--file --choice --trained-words --threshold --adapter --context"},
        ('answer runs/THE-RUN "turn on the kitchen fan" "who won the match"',),
    ),
    "eval": Help(
        {_COMMON: "--adapter --context"} | _PAIRS,
        ("eval runs/THE-RUN held-out.txt --reference",),
    ),
    "plan": Help(
        {
            _COMMON: "--boards --train --context",
            "The adapter": "--rank --targets --batch",
            "Generating": "--streams --mode --temperature",
        },
        ("plan fables", "plan fables --boards 3xesp32-s3,2xesp32-c6 --generate"),
    ),
    "flash": Help(
        {
            _COMMON: "--port --only --yes --restore",
            "The cluster": "--link --channel --baud --cluster",
            "MicroPython and files": "--profile --image --erase --no-backup --transport",
        },
        ("flash", "flash --port /dev/ttyUSB0 --link uart"),
    ),
    "discover": Help({}, ("discover", "discover --sim 2xesp32-s3")),
    "doctor": Help({_COMMON: "--full --output --power"}, ("doctor", "doctor --full")),
    "monitor": Help(
        {_COMMON: "--seconds --log --heartbeats", "Which boards": "--port --only --sim"},
        ("monitor --port /dev/ttyUSB0 --log boards.log",),
    ),
    "name": Help({"Options": "--remove"}, ("name /dev/ttyUSB0 left", "name left --remove")),
    "blink": Help({"Options": "--seconds --pin --port"}, ("blink /dev/ttyUSB0",)),
    "sim": Help(
        {
            _COMMON: "--keep --sensor",
            "Recordings": "--channels --units --rate",
            "Pins and faults": "--pin --show-pins --faults",
        },
        ("sim 6xesp32-s3", "sim esp32-c3 --keep desk --sensor recordings/wave"),
    ),
    "pretrain": Help(
        {
            _COMMON: "--output --label --group --force",
            "Features": "--ignore --keep --window --hop",
            "The model and its validation": "--hidden --folds --seed",
        },
        (
            "pretrain features.csv --group subject -o watch.safetensors",
            "pretrain recordings/ --label folder --window 50 -o moves.safetensors",
        ),
    ),
    "deploy": Help(
        {_COMMON: "--adapter --bare --context --output --yes", "Which boards": "--port --only --sim"},
        ("deploy moves.safetensors", "deploy runs/THE-RUN"),
    ),
    "pull": Help({"Options": "--output --port --only"}, ("pull -o adapters",)),
    "runs": Help({}, ("runs", "runs runs/ONE-RUN runs/ANOTHER-RUN")),
    "report": Help({"Options": "--output --csv"}, ("report runs/THE-RUN",)),
    "export": Help(
        {"Options": "--format --output --adapter --force"},
        ("export fables --adapter runs/THE-RUN --format peft -o tuned",),
    ),
    "bench": Help({"Commands": "features hops kernels scaling", "Options": "--help"}, ("bench kernels",)),
    "bench hops": Help({}, ("bench hops",)),
    "bench features": Help({"Options": "--only"}, ("bench features --only eval",)),
    "bench kernels": Help({"Options": "--every-position"}, ("bench kernels stories260K",)),
    "bench scaling": Help(
        {
            _COMMON: "--profile --counts --mode",
            "The work": "--tokens --batch --context --prompts --temperature",
        },
        ("bench scaling fables --counts 1,2,4 --link uart",),
    ),
}

_NAMES_WIDTH = 22  # the same in every group, and narrow enough to leave the meanings room in 80 columns
_WHOLE_SENTENCE = 1000  # click cuts a command's first sentence off at so many characters


def _layout(ctx: click.Context) -> Help:
    return HELP[ctx.command_path.removeprefix(ctx.find_root().command_path).strip()]


class GroupedCommand(click.Command):
    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        """Not from the context, since click keeps the option that the first one gives."""
        return ["-h", "--help"]

    def groups(self, ctx: click.Context) -> Iterator[tuple[str, list[Row]]]:
        rows = self._rows(ctx)

        def take(groups: Mapping[str, str]) -> list[tuple[str, list[Row]]]:
            return [
                (title, found)
                for title, names in groups.items()
                if (found := [rows.pop(name) for name in names.split() if name in rows])
            ]

        own = take(_layout(ctx).groups)
        yield from (*own[:1], *take(_WHERE), *own[1:], *take(_SELDOM_NEEDED))
        if rows:  # an option that `HELP` lacks fails a test, but is never hidden
            yield "Others", list(rows.values())

    def _rows(self, ctx: click.Context) -> dict[str, Row]:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        records = ((option, option.get_help_record(ctx)) for option in options)
        return {max(option.opts, key=len): record for option, record in records if record}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, rows in self.groups(ctx):
            width = _NAMES_WIDTH if rows[0][0].startswith("-") else 0
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), meaning) for name, meaning in rows], _NAMES_WIDTH)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        examples = _layout(ctx).examples
        with formatter.section("Examples" if len(examples) > 1 else "Example"):
            for example in examples:
                formatter.write(f"  espflock {example}\n")  # never wrapped, so that it can be pasted


class GroupedCommands(GroupedCommand, click.Group):
    def _rows(self, ctx: click.Context) -> dict[str, Row]:
        width = max(map(len, self.commands))
        return super()._rows(ctx) | {
            name: (name.ljust(width), command.get_short_help_str(_WHOLE_SENTENCE))
            for name, command in self.commands.items()
        }
