"""Measures experts for docs/reference/performance.md: python scripts/experts_figures.py MODEL TEXT TEXT TEXT

Every fifth line of each text is held out. One adapter for all gets as many tokens as the experts together.
"""

import statistics
import tempfile
from pathlib import Path

import click

from espflock import api, defaults
from espflock.data.examples import read_examples
from espflock.models.language import open_language_model

_PROMPT_WORDS = 10
_MOST_HELD_OUT = 40


@click.command()
@click.argument("model")
@click.argument("texts", nargs=-1, type=Path)
@click.option("--sim", help="Virtual boards, in place of the reference. The bits are the same.")
def main(model: str, texts: tuple[Path, ...], sim: str | None) -> None:
    where, reference = api.Where(sim, reference=not sim), api.Where(reference=True)
    tokenizer = open_language_model(model).source.tokenizer
    with tempfile.TemporaryDirectory() as scratch:
        folder, prompts = Path(scratch), {}
        for part in ("train", "held-out", "all"):
            (folder / part).mkdir()
        for text in texts:
            lines = [" ".join(example.text.split()) for example in read_examples(text)]
            kept, held = [line for at, line in enumerate(lines) if at % 5], lines[::5][:_MOST_HELD_OUT]
            (folder / "train" / text.name).write_text("\n\n".join(kept), "utf-8")
            (folder / "held-out" / text.name).write_text("\n\n".join(held), "utf-8")
            prompts[text.name] = [" ".join(line.split()[:_PROMPT_WORDS]) for line in held]
            # Equal shares, or the longest text would have the one adapter to itself.
            length = 0
            share: list[str] = []
            while length < defaults.TRAINING_TOKENS:
                share.append(kept[len(share) * 7 % len(kept)])
                length += len(tokenizer.encode(share[-1]))
            (folder / "all" / text.name).write_text("\n\n".join(share), "utf-8")
        experts = api.federate(model, folder / "train", where=where, mode="experts", runs=folder)
        tokens = len(texts) * defaults.TRAINING_TOKENS
        one = api.train(model, folder / "all", where=reference, tokens=tokens, patience=0, runs=folder)
        rows = []
        for client in experts["clients"]:
            name = client["name"]
            written = api.generate(model, prompts[name], where=where, adapter=experts["run"], tokens=1)
            right = statistics.fmean(stream["expert"] == name for stream in written["streams"])
            losses = (
                api.evaluate(model, folder / "held-out" / name, where=reference, adapter=adapter)["loss"]
                for adapter in (None, one["adapter"], client["adapter"])
            )
            rows.append((right, *losses))
            print(f"{name}, {len(prompts[name])} prompts: " + _line(rows[-1]))
    print(f"Mean ({experts['source']}): " + _line(tuple(map(statistics.fmean, zip(*rows, strict=True)))))


def _line(row: tuple[float, ...]) -> str:
    return "{:.1%} routed right; loss {:.3f} untuned, {:.3f} with one adapter, {:.3f} by its expert".format(
        *row
    )


if __name__ == "__main__":
    main()
