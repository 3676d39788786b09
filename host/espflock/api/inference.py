"""Generating text, and measuring quality."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.api.boards import Where
from espflock.api.planning import generating_workload
from espflock.api.session import MAX_SEED, FilePath, Model, check_range, choose_context, open_session
from espflock.data.text import read_windows
from espflock.models.float_reference import FloatReference
from espflock.models.footprint import Workload
from espflock.modes.interface import Prompt
from espflock.progress import Observer
from espflock.training import loop

_MAX_TEMPERATURE = 4


def generate(
    model: FilePath,
    prompt: str | Sequence[str] = "",
    *,
    where: Where,
    tokens: int = defaults.GENERATED_TOKENS,
    temperature: float = defaults.TEMPERATURE,
    seed: int = 0,
    adapter: FilePath | None = None,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Up to `tokens` new tokens; fewer if the model ends the text. Several prompts run side by side."""
    observer = observer or Observer()
    check_range("--tokens", tokens, 1, 10**9)
    check_range("--temperature", temperature, 0, _MAX_TEMPERATURE)
    check_range("--seed", seed, 0, MAX_SEED)
    opened = Model.open(model, tokenizer)
    tuned = opened.read_adapter(adapter)
    shape = opened.quantised.shape
    limit = choose_context(opened.loaded.name, shape, context, default=shape.max_context)
    texts = [prompt] if isinstance(prompt, str) else list(prompt) or [""]
    encoded = [opened.encode_prompt(text, limit) for text in texts]
    prompts = [Prompt(ids, min(tokens, limit - len(ids))) for ids in encoded]
    if (fewest := min(each.count for each in prompts)) < tokens:
        observer.note(f"A context of {limit} has room for {fewest} tokens after the longest prompt.")
    needed = max(len(each.tokens) + each.count for each in prompts)
    workload = generating_workload(context or needed, tuned.rank if tuned else 0, len(prompts))
    with open_session(opened, tuned, workload, where, observer) as session:
        started = session.seconds()
        streams = session.write(prompts, temperature, seed, observer)
        seconds = session.seconds() - started
        return {
            **streams[0],
            "streams": streams,
            "tokens_per_s": sum(len(stream["tokens"]) for stream in streams) / seconds,
            "source": session.source,
            **session.mode.report(),
            **session.tally(),
        }


def evaluate(
    model: FilePath,
    data: FilePath,
    *,
    where: Where,
    adapter: FilePath | None = None,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """The integer model's loss, beside the float model's with the same adapter."""
    observer = observer or Observer()
    opened = Model.open(model, tokenizer)
    tuned = opened.read_adapter(adapter)
    context = choose_context(opened.loaded.name, opened.quantised.shape, context)
    windows = read_windows(Path(data), opened.loaded.tokenizer, context)
    rank = tuned.rank if tuned else 0
    workload = Workload(context=context, in_flight=context, streams=1, rank=rank, training=False)
    with open_session(opened, tuned, workload, where, observer) as session:
        score = loop.score(session.mode, windows, observer, "Scoring")

    observer.phase("Scoring in float, on the PC", len(score.tops))
    in_float = FloatReference(tuned.merged(opened.loaded.llama) if tuned else opened.loaded.llama)
    float_total = 0.0
    float_tops: list[int] = []
    for window in windows:
        losses, tops = in_float.score(window)
        float_total += float(losses.sum())
        float_tops += tops.tolist()
        observer.advance(len(tops), float_total / len(float_tops))
    count = len(float_tops)
    return {
        "tokens": count,
        "loss": score.loss,
        "float_loss": float_total / count,
        "perplexity_ratio": math.exp(score.loss - float_total / count),
        "top1_agreement": sum(ours == theirs for ours, theirs in zip(score.tops, float_tops, strict=True))
        / count,
        "source": session.source,
    }
