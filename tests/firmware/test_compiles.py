import pytest

from espflock.devices.firmware import cross_compile, sources
from espflock.errors import RunError
from espflock.locations import shipped

FILES = sources() | {"main.py": shipped("firmware") / "main.py"}

each_architecture = pytest.mark.parametrize("architecture", ["xtensawin", "rv32imc"])


def test_no_firmware_file_is_left_out():
    assert set(shipped("firmware").rglob("*.py")) <= set(FILES.values())


@each_architecture
@pytest.mark.parametrize("name", FILES)
def test_compiles_to_the_format_of_stock_firmware(name, architecture):
    assert cross_compile(FILES[name], architecture, name).startswith(b"M\x06")


@each_architecture
def test_a_literal_too_large_for_viper_is_reported(architecture, tmp_path):
    source = tmp_path / "large.py"
    source.write_text("@micropython.viper\ndef mask(x: int) -> int:\n    return x & 0x7FFFFFFF\n")
    with pytest.raises(RunError, match="ViperTypeError"):
        cross_compile(source, architecture)
