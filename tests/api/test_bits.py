"""`bits`, from a plan to an export. The reference gives every expected value."""

import hashlib
import json

import pytest

from espflock import api
from espflock.api import Where
from espflock.defaults import NARROW_RATIOS
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.devices.firmware import cross_compile, sources
from espflock.errors import RunError, UserError
from espflock.models.adapter import metadata_of
from espflock.models.calibration import narrowed
from espflock.models.language import open_language_model
from espflock.models.quantise import outline, quantise
from espflock.models.stages.narrow_matrix import LAYOUTS
from espflock.models.store import piece_bytes
from espflock.modes.tensor.slices import Widths
from espflock.progress import Observer
from espflock.sim.faults import Quirks
from espflock.sim.interpreter import find_interpreter
from tests.rig import MODEL, Script, boards_with, with_modules
from tests.tiny import tiny_shape, write_tiny_model

PC = Where(reference=True)
TRAINING = {"tokens": 64, "context": 16, "val": SHIP_LOG_HELD_OUT, "bits": 4}


def write(model=MODEL, where=PC, **options):
    return api.generate(model, "Once upon", where=where, tokens=8, context=16, **options)["tokens"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return api.train(MODEL, SHIP_LOG, where=PC, runs=tmp_path_factory.mktemp("runs"), **TRAINING)


@pytest.mark.parametrize(("bits", "golden"), [(4, "012420732fbe18fa"), (5, "0137807e2acacd5f")])
def test_every_pc_makes_the_same_files(bits, golden):
    """If they are meant to change, raise the version of the cache, and change `sha256_at` for adapters."""
    model = narrowed(quantise(open_language_model(MODEL).source.llama), bits, Observer())
    files = b"".join(stage.blob() for stage in model.stages)
    assert hashlib.sha256(model.sha256.encode() + files).hexdigest()[:16] == golden
    assert b"".join(stage.blob() for stage in open_language_model(MODEL, bits=bits).stages) == files


def test_fewer_bits_cost_a_little_perplexity_and_say_so():
    script = Script()
    scores = [api.evaluate(MODEL, SHIP_LOG_HELD_OUT, where=PC, bits=n, observer=script) for n in (None, 5, 4)]
    assert [each["bits"] for each in scores] == [8, 5, 4]
    agreements = [each["top1_agreement"] for each in scores]
    assert agreements == sorted(set(agreements), reverse=True)
    assert scores[-1]["perplexity_ratio"] < 1.15
    assert [note[:31] for note in script.notes if "perplexity" in note] == [
        f"With {bits}-bit weights, fables-mini" for bits in (5, 4)
    ]


def test_a_run_and_its_adapter_remember_their_width(run):
    wanted = write(adapter=run["adapter"], bits=4)
    assert write(adapter=run["adapter"]) == write(run["run"]) == wanted
    assert metadata_of(run["adapter"])["base_bits"] == "4"
    assert api.plan(run["run"], "1xesp32-s3")["bits"] == 4
    assert api.evaluate(run["adapter"], SHIP_LOG_HELD_OUT, where=PC)["bits"] == 4


def test_another_width_than_an_adapters_is_refused_by_name(run, tmp_path):
    with pytest.raises(UserError, match="trained on 4-bit weights, and --bits 8 is another base model"):
        write(run["run"], bits=8)
    plain = api.train(MODEL, SHIP_LOG, where=PC, runs=tmp_path, **TRAINING | {"bits": None})
    assert "base_bits" not in metadata_of(plain["adapter"])
    with pytest.raises(UserError, match="trained on 8-bit weights, and --bits 5"):
        api.train(MODEL, SHIP_LOG, adapter=plain["adapter"], bits=5, where=PC, runs=tmp_path)


@pytest.mark.parametrize("bits", [0, 3, 6, 16, "4", 4.0])
def test_a_width_that_does_not_exist_is_refused(bits):
    for work in (write, lambda bits: api.plan(MODEL, bits=bits)):
        with pytest.raises(UserError, match="Choose from 4, 5, 8"):
            work(bits=bits)


def test_boards_that_divide_the_vocabulary_train_to_the_references_adapter(
    tmp_path, micropython32, monkeypatch
):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    model = write_tiny_model(tmp_path, tiny_shape(layers=1, vocabulary=333))
    (val := tmp_path / "val.txt").write_text(SHIP_LOG_HELD_OUT.read_text().splitlines()[0])
    boards = Where("3xesp32-s3-n8r2", split="0=head..embedding,1=head..embedding,2=attention0..feed-forward0")
    found, wanted = (
        api.train(model, SHIP_LOG, where=where, runs=tmp_path, **TRAINING | {"val": val})
        for where in (boards, PC)
    )
    assert found["adapter_sha256"] == wanted["adapter_sha256"]


def test_tensor_mode_gives_the_references_tokens(tmp_path):
    """One board's heads fill panels, one's begin inside a panel, and one board has none."""
    shape = tiny_shape(dim=48, hidden=70, layers=1, heads=2, kv_heads=2, head_size=24, vocabulary=333)
    model = write_tiny_model(tmp_path, shape)
    assert write(model, Where("3xesp32-s3-psram"), mode="tensor", bits=4) == write(model, bits=4)


@pytest.mark.parametrize("head_size", [8, 16])
def test_a_slice_stays_narrow_unless_it_divides_a_panel(tmp_path, head_size):
    model = open_language_model(write_tiny_model(tmp_path, tiny_shape(layers=1, dim=4 * head_size)), bits=4)
    for own in Widths.of(model).divide([1, 1]):
        stages = [stage.split(own) for stage in model.stages]
        assert [stage.layout.bits for stage in stages] == [4, 4 if head_size == 16 else 8, 4, 4]
        for whole, stage in zip(model.stages, stages, strict=True):
            weights = sum(layout.weight_bytes for layout in whole.slice_layouts(own))
            assert weights < len(stage.blob()) < weights + 400


def test_a_board_whose_kernel_is_wrong_refuses_narrow_weights_each_time(tmp_path):
    source = sources()["flock/kernels/narrow_weights.py"].read_text()
    (tmp_path / "wrong.py").write_text(source.replace("out[7]", "out[6]"))
    wrong = {
        "/kernels/narrow_weights.mpy": cross_compile(tmp_path / "wrong.py", find_interpreter().architecture)
    }
    with boards_with("esp32-s3-psram", {0: with_modules(lambda modules: modules | wrong)}) as boards:
        for _ in range(2):
            with pytest.raises(RunError, match="failed their check: decode"):
                write(where=Where(ports=boards.ports, retries=0), bits=4)


def test_a_board_with_no_room_for_code_after_wifi_restarts_once_and_imports_it_early():
    with boards_with("esp32-s2-psram", quirks={0: Quirks(scarce_executable_ram=True)}) as boards:
        for bits in (4, 8, 5):
            assert write(where=Where(ports=boards.ports), bits=bits) == write(bits=bits)
        assert len(boards.statistics()[0].resets) == 1


def test_deployed_boards_keep_their_width_with_their_adapter(run, tmp_path):
    with boards_with("esp32-s3-psram") as boards:
        options = {"where": Where(ports=boards.ports), "output": tmp_path, "context": 16}
        narrow = api.deploy(run["run"], **options)["model"]
        assert narrow == open_language_model(MODEL, bits=4).sha256 == api.deploy(MODEL, **options)["model"]
        with pytest.raises(UserError, match="add --bare"):
            api.deploy(MODEL, bits=8, **options)
        [board] = api.pull(where=options["where"], output=tmp_path)["boards"]
        assert write(board["adapter"]) == write(run["run"])


def test_plan_offers_the_widths_that_fit(tmp_path):
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8}
    config |= {"num_attention_heads": 4, "vocab_size": 2048, "max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        UserError, match=r"It fits with --bits 4\. .* 4\.5 each.*% in perplexity\.\nIt fits with --bits 5"
    ):
        api.plan(tmp_path, "1xesp32-s3-n8r2", training=False)
    planned = api.plan(tmp_path, "1xesp32-s3-n8r2", training=False, bits=4)
    assert (planned["fits"], planned["perplexity_ratios"]) == (True, [*NARROW_RATIOS[4]])


def test_a_plan_counts_the_weights_on_flash_at_its_own_width():
    shape = tiny_shape(dim=256, hidden=768, heads=4)
    totals = [sum(piece_bytes(outline("", shape, LAYOUTS[n]).stages[2].layouts.values())) for n in (8, 4, 5)]
    assert totals == [3 * 256 * 768 * bits / 8 for bits in (8, 4.5, 5.5)]


def test_an_export_holds_the_weights_that_the_adapter_was_trained_on(run, tmp_path):
    api.export(run["run"], merged := tmp_path / "merged.bin", format="llama2c")
    ours = api.evaluate(run["run"], SHIP_LOG_HELD_OUT, where=PC)
    theirs = api.evaluate(merged, SHIP_LOG_HELD_OUT, where=PC)["float_loss"]
    assert abs(theirs - ours["loss"]) < 0.002 < abs(theirs - ours["float_loss"])
