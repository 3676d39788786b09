import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from espflock.models.adapter import Adapter
from espflock.models.quantise import quantise
from flockcore import formats
from tests.micropython import run_with_firmware
from tests.tiny import random_llama, tiny_shape

MODEL = quantise(random_llama(tiny_shape(dim=4, hidden=3, heads=2, kv_heads=1, vocabulary=5, layers=1)))
STAGE = MODEL.stages[1]
FILE, BLOB = STAGE.blob(), Adapter.fresh(MODEL, 2, 0).blob(1)


def read(data):
    reader = formats.Reader(io.BytesIO(data).readinto)
    reader.take(100)
    reader.take(len(FILE) - 128)
    reader.verify()
    return reader.header


def check(blob):
    return formats.check_adapter(blob, STAGE.header.kind, STAGE.adapted_layouts)


def damaged(data):
    yield data + b"\0"
    for i in range(len(data)):
        yield data[:i]
        yield data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :]


def resealed(data, end, index, value):
    part = data[:index] + bytes([value]) + data[index + 1 : end]
    return part + formats.checksum(part) + data[end + 4 :]


def test_whole_files_are_read():
    assert vars(read(FILE)) == vars(STAGE.header) | {"bits": 0}
    assert check(BLOB) == (2, 0b1100)  # with no adapters of keys and values


@pytest.mark.parametrize(("parse", "data"), [(read, FILE), (check, BLOB)], ids=["stage", "adapter"])
def test_any_cut_flip_or_addition_is_rejected(parse, data):
    for bad in damaged(data):
        with pytest.raises(ValueError, match="damaged"):
            parse(bad)


@pytest.mark.parametrize(("index", "value"), [(4, 2), (5, len(formats.KINDS))], ids=["version", "kind"])
def test_a_sound_file_of_another_version_or_kind_is_rejected(index, value):
    with pytest.raises(ValueError, match="foreign"):
        read(resealed(FILE, 20, index, value))
    with pytest.raises(ValueError, match="foreign"):
        check(resealed(BLOB, len(BLOB) - 4, index, value))


@given(st.sampled_from([b"", formats.STAGE_MAGIC, BLOB[:6]]), st.binary(max_size=60))
def test_noise_raises_only_value_error(start, noise):
    for parse in (read, check):
        with pytest.raises(ValueError, match="damaged"):
            parse(start + noise)


@given(st.integers(1, 8192))
def test_a_piece_is_whole_panels_and_small_where_it_can_be(columns):
    rows = formats.piece_rows(columns)
    assert rows % 16 == 0
    assert rows == 16 or 1024 < rows * formats.padded(columns) <= 2048


def test_micropython_accepts_and_rejects_the_same(micropython, tmp_path):
    script = f"""
import io
from flockcore import formats

def read(data):
    reader = formats.Reader(io.BytesIO(data).readinto)
    reader.take({len(FILE) - 28})
    reader.verify()
    return reader.header

def accepted(parse, data):
    try:
        return bool(parse(data))
    except ValueError:
        return False

header = read({FILE})
check = lambda blob: formats.check_adapter(blob, header.kind, {list(map(tuple, STAGE.adapted_layouts))})
print(header.kind, header.key_exponent)
for parse, data in ((read, {FILE}), (check, {BLOB})):
    flips = sum(accepted(parse, data[:i] + bytes([data[i] ^ 4]) + data[i + 1 :]) for i in range(len(data)))
    print(accepted(parse, data), flips, sum(accepted(parse, data[:i]) for i in range(len(data))))
"""
    lines = run_with_firmware(micropython, tmp_path, script).splitlines()
    assert lines == [f"attention {STAGE.header.key_exponent}", "True 0 0", "True 0 0"]
