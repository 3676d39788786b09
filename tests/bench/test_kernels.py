import copy
import dataclasses
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from espflock.bench import baselines, callgrind, kernels
from espflock.bench.emulator import ARCHITECTURES
from espflock.bench.qemu import EmulationError
from espflock.bench.recording import record, sampled_positions
from espflock.bench.replay import Replayer
from espflock.bench.runtime import TARGETS
from espflock.cli import main
from espflock.devices.firmware import BUILDS, TIERS
from espflock.devices.profiles import profile
from espflock.models.cost import JOB_CALLS, RUN_CALLS
from espflock.models.kernel_costs import sequencing
from espflock.models.language import open_language_model
from espflock.models.reference import Reference
from tests.conftest import missing
from tests.firmware.twins import emulated_kernels
from tests.tiny import tiny_shape, write_tiny_model

pytestmark = pytest.mark.usefixtures("qemu")
# Two layers, since the first needs no gradient of its keys and values.
SMALL = tiny_shape(dim=16, hidden=24, layers=2, heads=2, kv_heads=1, vocabulary=272, max_context=64)


@pytest.mark.long
def test_a_model_of_stories260ks_shape_meets_the_targets(capsys, monkeypatch):
    if not os.environ.get("ESPFLOCK_TEST_FULL"):  # two tokens about the middle keep the mean, and one nearly
        monkeypatch.setattr(kernels, "sampled_positions", lambda _, count: [21, 42] if count > 2 else [32])
    assert main(["bench", "kernels", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["macs"], result["context"], result["source"]) == (259_328, 64, "emulated")
    for architecture, native in (("xtensawin", 2.6), ("rv32imc", 3.5)):
        per_mac, per_token = result["per_mac"][architecture], result["per_token"][architecture]
        assert 6 < per_mac["viper"] <= 8.5
        assert 1 < per_mac["native"] <= native
        assert 50 < per_mac["textbook"] < 80
        assert per_token["textbook"] > per_mac["textbook"] * result["macs"]
        for tier in ("viper", "native"):
            assert 1 < result["per_mac_backward"][architecture][tier] <= 9.5
            tokens = [result[key][architecture][tier] for key in ("per_token_adapted", "per_token_training")]
            assert per_mac[tier] * result["macs"] < per_token[tier] < tokens[0] < tokens[1]
    assert result["per_token"]["xtensawin"]["viper"] <= 3_600_000
    assert result["per_token"]["xtensawin"]["native"] <= 1_600_000
    assert 0.25 < result["per_mac"]["xtensawin"]["vector"] <= 0.6
    assert 0.25 < result["per_mac_backward"]["xtensawin"]["vector"] <= 0.8
    for key in ("per_token", "per_token_training"):
        counted, charged = result[key]["xtensawin"], result[key + "_charged"]["xtensawin"]
        sequencer = charged["native"] - counted["native"]  # which is the same in both tiers
        assert 0 < sequencer < counted["native"] / 6
        assert counted["vector"] < charged["vector"] - sequencer < counted["native"] / 2
    assert result["estimate"]["tier"] == "vector"
    assert result["estimate"]["tokens_per_s"]["native"] > 38
    if result["notes"]:
        missing(result["notes"])
    assert 6.5 < result["per_mac_c"]["rv32imc"] < 7.5
    assert result["calls_from_python"]["generating"] == 2
    # A call from Python took 2,663 instructions when the time of one was estimated.
    charged = 2663 * (2 + RUN_CALLS + JOB_CALLS)
    assert result["interpreter"]["per_token"]["generating"] == pytest.approx(charged, rel=0.25)
    for architecture, tier in BUILDS:
        counted = result["sequencer_per_call"][architecture][tier]
        assert 0.7 * counted < sequencing(architecture, tier) < counted


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("small"), SMALL)


@pytest.fixture(scope="module")
def steps_and_adapter(small):
    names = Replayer("rv32imc", "viper").kernels
    positions = {"generating": range(64), "adapted": [21, 42], "training": [21, 42]}
    return record(open_language_model(small), profile(kernels.BOARD), 64, positions, names)


@pytest.fixture
def recording(steps_and_adapter):
    return steps_and_adapter[0]


@pytest.fixture
def recorded(monkeypatch, steps_and_adapter):
    """The command takes its sample from the one recording."""
    steps, adapter = steps_and_adapter

    def sample(model, profile, context, positions, names):
        return steps | {"generating": [steps["generating"][at] for at in positions["generating"]]}, adapter

    monkeypatch.setattr(kernels, "record", sample)
    monkeypatch.setitem(kernels._SAMPLES, "generating", 2)


def test_the_sample_of_positions_has_the_mean_of_all(recording):
    replayer = Replayer("rv32imc", "native")
    with ThreadPoolExecutor(2) as pool:
        totals = [sum(counts) for counts in pool.map(replayer.count, recording["generating"])]
    assert totals[-1] > 1.05 * totals[0]
    assert np.mean([totals[at] for at in sampled_positions(64, 8)]) == pytest.approx(
        np.mean(totals), rel=0.02
    )


@pytest.mark.parametrize("count", [2, 8])
def test_any_context_is_sampled_about_its_middle(count):
    for context in range(2, 65):
        positions = sampled_positions(context, count)
        assert set(positions) <= set(range(context))
        assert np.mean(positions) == (context - 1) / 2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_replay_counts_what_a_call_by_itself_counts_less_its_conversions(recording, architecture):
    step = recording["generating"][5]
    counts = Replayer(architecture, "native").count(step)
    module = emulated_kernels(architecture, "native")["remember"][1]
    alone = module.count("remember", SMALL.head_size, 9, bytearray(64), 0, bytearray(256), 5)[1]
    replayed = {count for kernel, count in zip(step.calls, counts, strict=True) if kernel == "remember"}
    assert len(replayed) == 1
    assert 6 * 10 < alone - replayed.pop() < 6 * 17


def spoil(monkeypatch, kernel, architecture, tier):
    """In that build, the kernel returns at once."""
    start = Replayer.__init__

    def spoiled(replayer, *build):
        start(replayer, *build)
        if build == (architecture, tier):
            replayer.add_code({kernel: TARGETS[architecture].identity()})

    monkeypatch.setattr(Replayer, "__init__", spoiled)


def test_each_kernel_is_missed_if_it_does_nothing(recording):
    steps = [recording["generating"][9], recording["training"][-1], *recording["update"]]  # on its way back
    sound = Replayer("rv32imc", "native")
    names = set(sound.kernels) - {"relu", "consolidate", "decode"}  # only options call for those
    names -= {"copy"}  # which here clears what the head then writes over
    assert {kernel for step in steps for kernel in step.calls} == names | {"copy"}
    for name in names:
        replayer = copy.deepcopy(sound)
        replayer.add_code({name: TARGETS["rv32imc"].identity()})
        with pytest.raises(EmulationError, match="The native tier on rv32imc"):
            for step in steps:
                if name in step.calls:
                    replayer.count(step)


def test_one_wrong_bit_in_a_result_is_noticed(recording):
    step = recording["generating"][9]
    after = step.after.copy()
    after[np.flatnonzero((step.before != after) & ~step.scratch)[-1]] ^= 1
    with pytest.raises(EmulationError, match="1 bytes differ"):
        Replayer("xtensawin", "viper").count(dataclasses.replace(step, after=after))


@pytest.mark.parametrize("tier", TIERS)
def test_a_wrong_kernel_fails_the_command(monkeypatch, capsys, small, recorded, tier):
    hide(monkeypatch, "gcc", "valgrind")
    spoil(monkeypatch, "product", "xtensawin", tier)
    assert main(["bench", "kernels", str(small), "--json"]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert f"The {tier} tier on xtensawin is wrong" in err


def test_a_board_that_differs_from_the_reference_fails_the_command(monkeypatch, capsys, small):
    monkeypatch.setattr(Reference, "generate", lambda *arguments: iter([0] * 64))
    assert main(["bench", "kernels", str(small)]) == 1
    assert "its text is not the reference's" in capsys.readouterr().err


def test_a_wrong_baseline_is_noticed(monkeypatch, tmp_path, small):
    source = (baselines.BOARD_CODE / "textbook.py").read_text()
    (tmp_path / "textbook.py").write_text(source.replace("weight -= 256", "weight -= 255"))
    monkeypatch.setattr(baselines, "BOARD_CODE", tmp_path)
    with pytest.raises(EmulationError, match="textbook product on rv32imc is wrong"):
        baselines.textbook_instructions(baselines.base_matrices(open_language_model(small))[0], "rv32imc")


def hide(monkeypatch, *parts):
    which = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda name: None if any(p in str(name) for p in parts) else which(name)
    )


def test_without_gcc_and_valgrind_the_rest_is_printed(monkeypatch, capsys, small, recorded):
    hide(monkeypatch, "gcc", "valgrind")
    assert main(["bench", "kernels", str(small)]) == 0
    out = capsys.readouterr().out
    for text in (
        "A training token",
        "tokens/s",
        "apt install gcc-riscv64-unknown-elf",
        "apt install valgrind",
    ):
        assert text in out


def test_without_qemu_the_command_says_how_to_install_it(monkeypatch, capsys, small):
    hide(monkeypatch, "qemu")
    assert main(["bench", "kernels", str(small)]) == 2
    assert "apt install qemu-user" in capsys.readouterr().err


def test_a_model_too_large_for_one_board_is_refused(capsys, tmp_path):
    model = write_tiny_model(tmp_path, tiny_shape(dim=512, hidden=4096, layers=1))
    assert main(["bench", "kernels", str(model)]) == 2
    assert "Give a smaller model" in capsys.readouterr().err


def test_a_missing_model_is_named(capsys, tmp_path):
    assert main(["bench", "kernels", str(tmp_path / "absent.bin")]) == 2
    assert "absent.bin" in capsys.readouterr().err


def test_callgrinds_count_leaves_out_kernels_and_repeats():
    interpreter = "ob=/bin/micropython\nfn=run\n0 10\n+2 5\ncob=???\ncalls=1 0\n0 900\n"
    assert callgrind.outside_kernels(interpreter + "ob=???\nfn=0x1\n0 900\ntotals: 915\n") == 15
