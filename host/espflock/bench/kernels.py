"""`bench kernels`: a token's instructions on each chip and tier, and what they mean for one board."""

import itertools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from espflock import defaults
from espflock.bench import baselines
from espflock.bench.callgrind import CallgrindError, InterpreterWork, count_interpreter
from espflock.bench.emulator import ARCHITECTURES
from espflock.bench.program import SEQUENCER
from espflock.bench.recording import record, sampled_positions
from espflock.bench.replay import Replayer, Tally
from espflock.bench.trace import Step
from espflock.devices import speeds
from espflock.devices.firmware import BUILDS, tier_of
from espflock.devices.profiles import profile
from espflock.files import FilePath
from espflock.models.cost import JOB_CALLS, RUN_CALLS, Work
from espflock.models.language import open_language_model
from espflock.modes.session import choose_context
from espflock.progress import Observer

BOARD = "esp32-s3-psram"
_SAMPLES = {"generating": 8, "adapted": 2, "training": 2}  # positions replayed

Kernels = tuple[str, str]  # an architecture and a tier
Tallies = Mapping[str, Tally]  # by workload


def measure_kernels(
    model: FilePath = defaults.DEMO_MODEL,
    *,
    every_position: bool = False,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """The document that `--json` prints. A wrong result from any tier raises RunError."""
    observer = observer or Observer()
    replayers = {kernels: Replayer(*kernels) for kernels in BUILDS}
    opened = open_language_model(model, tokenizer, trust_tokenizer)
    context = choose_context(opened.name, opened.source.shape, None)
    forward, backward = baselines.base_matrices(opened)
    macs, backward_macs = (sum(each.weights.size for each in matrices) for matrices in (forward, backward))
    samples = dict.fromkeys(_SAMPLES, context) if every_position else _SAMPLES
    positions = {name: sampled_positions(context, count) for name, count in samples.items()}

    observer.phase("Recording kernel calls on a virtual board")
    names = replayers[BUILDS[0]].kernels
    steps, adapter = record(opened, profile(BOARD), context, positions, names)

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        counting = pool.submit(count_interpreter, opened, adapter)
        in_viper = pool.map(baselines.textbook_instructions, itertools.repeat(forward), ARCHITECTURES)
        compiling = pool.submit(baselines.c_instructions, forward)
        tallies = _replay(steps, replayers, pool, observer)
        textbook, in_c = dict(zip(ARCHITECTURES, in_viper, strict=True)), compiling.result()
        notes = [baselines.NO_COMPILER] if in_c is None else []
        try:
            interpreter = counting.result()
        except CallgrindError as error:
            interpreter = None
            notes.append(f"No count of the interpreter: {error}")
    finally:
        pool.shutdown(cancel_futures=True)

    def by_kernels(figure: Callable[[Any], Any], of: Mapping[Kernels, Any] = tallies) -> dict[str, Any]:
        return {
            each: {tier: figure(of[chip, tier]) for chip, tier in BUILDS if chip == each}
            for each in ARCHITECTURES
        }

    per_mac = by_kernels(lambda counted: counted["generating"].forward / macs)
    per_token = by_kernels(lambda counted: round(counted["generating"].total))
    for each in ARCHITECTURES:
        viper = tallies[each, "viper"]["generating"]
        per_mac[each] = {"textbook": textbook[each] / macs} | per_mac[each]
        per_token[each] = {"textbook": round(viper.total - viper.forward + textbook[each])} | per_token[each]
    charged = by_kernels(lambda counted: round(counted["generating"].charged))
    for each in ARCHITECTURES:
        charged[each] = {
            "textbook": per_token[each]["textbook"] + charged[each]["viper"] - per_token[each]["viper"]
        } | charged[each]
    any_tallies = tallies[BUILDS[0]]  # all tiers make the same calls
    from_python = {name: any_tallies[name].calls[SEQUENCER] for name in positions}
    calls = {name: sum(any_tallies[name].calls.values()) - from_python[name] for name in positions}
    weight_bytes = sum(matrix.panels().size for matrix in forward)
    return {
        "model": opened.name,
        "context": context,
        "rank": adapter.rank,
        "positions": {name: [at + 1 for at in each] for name, each in positions.items()},
        "macs": macs,
        "calls": calls,
        "calls_from_python": from_python,
        "per_mac": per_mac,
        "per_mac_c": None if in_c is None else {baselines.C_ARCHITECTURE: in_c / macs},
        "per_mac_backward": by_kernels(lambda counted: counted["training"].backward / backward_macs),
        "per_token": per_token,
        "per_token_adapted": by_kernels(lambda counted: round(counted["adapted"].total)),
        "per_token_training": by_kernels(
            lambda counted: round(counted["training"].total + counted["update"].total / context)
        ),
        "sequencer_per_call": by_kernels(
            lambda counted: round(counted["generating"].sequencer / calls["generating"])
        ),
        "per_token_charged": charged,
        "per_token_training_charged": by_kernels(
            lambda counted: round(counted["training"].charged + counted["update"].charged / context)
        ),
        "profile": by_kernels(lambda counted: _profile(counted["generating"])),
        "profile_training": by_kernels(lambda counted: _profile(counted["training"])),
        "code_bytes": by_kernels(lambda replayer: replayer.code_bytes, replayers),
        "interpreter": interpreter and _interpreter(interpreter, calls, per_token),
        "estimate": _estimate(
            charged,
            from_python["generating"] + RUN_CALLS + JOB_CALLS,
            weight_bytes,
            interpreter,
        ),
        "notes": notes,
        "source": "emulated",
    }


def _replay(
    workloads: dict[str, list[Step]], replayers: dict[Kernels, Replayer], pool: Executor, observer: Observer
) -> dict[Kernels, Tallies]:
    pending = {
        (kernels, name): [pool.submit(replayer.count, step) for step in steps]
        for name, steps in workloads.items()
        for kernels, replayer in replayers.items()
    }
    observer.phase("Replaying them under QEMU", sum(map(len, pending.values())), "steps")
    for future in itertools.chain(*pending.values()):
        future.result()
        observer.advance(1)
    return {
        kernels: {
            name: Tally(steps, [future.result() for future in pending[kernels, name]])
            for name, steps in workloads.items()
        }
        for kernels in replayers
    }


def _profile(counted: Tally) -> dict[str, dict[str, float]]:
    return {
        kernel: {"calls": counted.calls[kernel], "instructions": round(instructions)}
        for kernel, instructions in counted.instructions.items()
    }


def _interpreter(
    work: InterpreterWork, calls: Mapping[str, float], per_token: Mapping[str, Mapping[str, int]]
) -> dict[str, Any]:
    own = work.per_token["generating"]
    return {
        "architecture": work.architecture,
        "per_token": {name: round(count) for name, count in work.per_token.items()},
        "per_call": {
            name: round(count / calls[name]) for name, count in work.per_token.items()
        },  # of a kernel
        "share": {
            each: {tier: own / (own + count) for tier, count in counts.items()}
            for each, counts in per_token.items()
        },
        "source": "estimate",
    }


def _estimate(
    per_token: Mapping[str, Mapping[str, int]], calls: float, weight_bytes: int, work: InterpreterWork | None
) -> dict[str, Any]:
    """One board's rate: with a fixed time a call, and again with the interpreter's counted instructions."""
    board = profile(BOARD)
    counts = per_token[board.architecture]

    def rates(more: int, calls: float) -> dict[str, float]:
        return {
            tier: 1 / speeds.compute_seconds(Work(count + more, calls, weight_bytes), board)
            for tier, count in counts.items()
        }

    tier = tier_of(board)
    kernels = Work(counts[tier], 0, 0)
    parts = {"kernels": kernels, "calls": Work(0, calls, 0), "psram": Work(0, 0, weight_bytes)}
    return {
        "profile": BOARD,
        "tier": tier,
        "tokens_per_s": rates(0, calls),
        "tokens_per_s_callgrind": work and rates(round(work.per_token["generating"]), 0),
        "seconds": {name: speeds.compute_seconds(part, board) for name, part in parts.items()},
        "source": "estimate",
    }
