import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from espflock import locations
from espflock.errors import UserError
from espflock.models import cache, language
from espflock.models.catalog import load_model
from espflock.models.formats import llama2c
from espflock.models.formats.tokenizer_files import write_llama2c_tokenizer
from espflock.models.language import open_language_model
from espflock.progress import Observer
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer

LLAMA = random_llama(tiny_shape())


class Phases(Observer):
    def __init__(self):
        self.names, self.total, self.done = [], 0, 0

    def phase(self, name, total=None, unit=""):
        self.names.append(name)
        self.total += total or 0

    def advance(self, count, loss=None):
        self.done += count


def described(model):
    stages = [(vars(stage.header), stage.layer, stage.blob()) for stage in model.stages]
    results = model.reference().score([1, 5, 9, 2])
    return model.sha256, model.notes, model.source.shape, model.source.tokenizer.end, stages, results


def entries():
    return sorted((locations.cache_dir() / "quantised").iterdir())


def is_imported(path):
    open_language_model(path, observer=(phases := Phases()))
    assert phases.done == phases.total
    return bool(phases.names)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Of a model that counts as large, once `expected` has opened it as a small one."""
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path / "home"))
    llama2c.write_model(tmp_path / "m.bin", LLAMA)
    write_llama2c_tokenizer(tmp_path / "tokenizer.bin", tiny_tokenizer())
    return tmp_path / "m.bin"


@pytest.fixture(autouse=True)
def expected(path, monkeypatch):
    small = described(open_language_model(path))
    monkeypatch.setattr("espflock.models.llama.LARGE", 0)
    return small


def test_a_second_import_reads_no_float_weights_and_gives_the_same_model(path, expected, monkeypatch):
    assert described(open_language_model(path)) == expected
    with monkeypatch.context() as patched:
        patched.setattr(llama2c, "read_model", None)
        again = open_language_model(path.rename(path.with_name("moved.bin")))
        assert described(again) == expected
    np.testing.assert_array_equal(again.source.llama.blocks[-1].down, LLAMA.blocks[-1].down)


def test_a_file_that_changed_is_imported_again_even_with_its_old_size_and_time(path, expected):
    assert is_imported(path) and not is_imported(path)
    status = path.stat()
    llama2c.write_model(path, random_llama(tiny_shape(), seed=1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_language_model(path).sha256 != expected[0]


def test_a_file_that_changes_while_it_is_in_use_is_refused(path, monkeypatch):
    llama = load_model(path).llama
    os.utime(path, (1, 1))
    with pytest.raises(UserError, match="has changed while"):
        list(llama.blocks)

    def changing(*_):
        llama2c.write_model(path, random_llama(tiny_shape(), seed=1))
        return 1.0

    monkeypatch.setattr(language, "perplexity_ratio", changing)
    with pytest.raises(UserError, match="has changed while"):
        open_language_model(path)
    assert not locations.cache_dir().exists()


def test_a_damaged_entry_is_made_again(path, expected):
    open_language_model(path)
    whole = (entry := entries()[0]).read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 997)]
    for damaged in (b"", whole[:-1], bytes(len(whole)), *flipped):
        entry.write_bytes(damaged)
        assert cache.find(entry.stem, language.Layout) is None
    assert described(open_language_model(path)) == expected
    assert not is_imported(path)


def test_imports_may_race_and_a_cache_may_be_unwritable(path, expected, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(lambda _: described(open_language_model(path)), range(3))] == [expected] * 3
    assert len(entries()) == 1 and not is_imported(path)
    monkeypatch.setenv("ESPFLOCK_HOME", str(path))
    assert described(open_language_model(path)) == expected


def test_the_entries_that_were_used_last_stay(path, monkeypatch):
    open_language_model(path)
    (first,) = entries()
    for name in ("old.safetensors", ".espflock-0.part"):
        first.with_name(name).write_bytes(first.read_bytes())
        os.utime(first.with_name(name), (time.time() - 7200,) * 2)
    monkeypatch.setattr(cache, "_MOST_BYTES", 2.5 * first.stat().st_size)
    open_language_model(path, trust_tokenizer=True)
    assert first in entries() and len(entries()) == 2
