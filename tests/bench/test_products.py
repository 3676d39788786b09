import pytest
from click.testing import CliRunner

from espflock.bench import products
from espflock.bench.emulator import ARCHITECTURES
from espflock.models.quantise import quantise
from tests.firmware.stage_runs import STORIES
from tests.tiny import random_llama, write_tiny_model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_products_of_stories260k_meet_their_targets(qemu, architecture):
    per_mac = products.count_products(quantise(random_llama(STORIES)), architecture)
    assert 6 < per_mac.forward <= 8.5
    assert 6 < per_mac.backward <= 9.5


def test_the_command_prints_both_architectures(qemu, tmp_path):
    result = CliRunner().invoke(products.main, [str(write_tiny_model(tmp_path))])
    assert [line.split(":")[0] for line in result.output.splitlines()] == list(ARCHITECTURES)


def test_the_command_names_a_missing_model(tmp_path):
    result = CliRunner().invoke(products.main, [str(tmp_path / "absent.bin")])
    assert result.exit_code == 2
    assert "absent.bin" in result.output
