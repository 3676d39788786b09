import hashlib
import http.server
import shutil
import socket
import threading

import pytest

from espflock.errors import UserError
from espflock.models import hub as hub_module
from espflock.models.catalog import KNOWN_MODELS, load_model, open_checkpoint
from espflock.models.formats import llama2c
from espflock.models.formats.tokenizer_files import write_llama2c_tokenizer
from espflock.models.hub import HubFile
from espflock.models.tokenizer.scored import ScoredTokenizer
from tests.tiny import SHAPE, tiny_tokenizer, write_tiny_model

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "model")


def test_a_file_and_its_folder_give_the_same_model(model):
    for name in (model, str(model), model.parent):
        loaded = load_model(name)
        assert (loaded.name, loaded.llama.shape, loaded.tokenizer.size) == ("tiny", SHAPE, SHAPE.vocabulary)


def test_other_files_in_the_folder_do_not_matter(model):
    shutil.copy(model, model.with_name("._tiny.bin"))
    shutil.copy(model.with_name("tokenizer.bin"), model.with_name("same-again.bin"))
    model.with_name("firmware.bin").write_bytes(b"\xe9" * 10**6)
    model.with_name("tiny.pt").write_bytes(b"PK\x03\x04")
    model.with_name("folder.bin").mkdir()
    write_llama2c_tokenizer(model.with_name("tok300.bin"), tiny_tokenizer(300))
    loaded = load_model(model.parent)
    assert (loaded.name, loaded.tokenizer.size) == ("tiny", SHAPE.vocabulary)


def test_the_shape_needs_neither_weights_nor_tokenizer(model):
    model.with_name("tokenizer.bin").unlink()
    data = model.read_bytes()
    model.write_bytes(data[:28].ljust(len(data), b"\xff"))
    assert open_checkpoint(model.parent).shape == SHAPE


@pytest.mark.parametrize("name", ["fable", "", "no/such.bin", "x" * 5000], ids=lambda name: name[:12])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(UserError, match="one of: fables, fables-mini, stories260K"):
        load_model(name)


def test_a_folder_needs_exactly_one_model(model):
    shutil.copy(model, model.with_name("other.bin"))
    with pytest.raises(UserError, match=r"several models: other\.bin, tiny\.bin"):
        load_model(model.parent)
    model.unlink()
    model.with_name("other.bin").unlink()
    with pytest.raises(UserError, match="holds no model"):
        load_model(model.parent)


def test_a_folder_cloned_without_lfs_is_named(model):
    model.write_text(LFS_POINTER)
    model.with_name("tokenizer.bin").write_text(LFS_POINTER)
    with pytest.raises(UserError, match=r"tiny\.bin is a Git LFS pointer"):
        load_model(model.parent)


@pytest.mark.parametrize("name", ["fables", "fables-mini"])
def test_a_known_models_shape_is_that_of_its_file(name):
    assert open_checkpoint(name).shape == llama2c.open_checkpoint(KNOWN_MODELS[name].weights()).shape


def test_a_tokenizer_of_another_size_is_refused(model):
    tokenizer = model.with_name("tokenizer.bin")
    write_llama2c_tokenizer(tokenizer, tiny_tokenizer(400))
    for given in (tokenizer, None):
        with pytest.raises(UserError, match=r"has 400 tokens, but tiny\.bin has 320"):
            load_model(model, given)


def test_a_missing_or_unreadable_tokenizer_is_explained(model):
    tokenizer = model.with_name("tokenizer.bin")
    tokenizer.write_text(LFS_POINTER)
    with pytest.raises(UserError, match=r"tokenizer\.bin is a Git LFS pointer"):
        load_model(model)
    tokenizer.unlink()
    with pytest.raises(UserError, match=r"(?s)no tokenizer of 320 tokens.*--tokenizer"):
        load_model(model)
    with pytest.raises(UserError, match="No such file"):
        load_model(model, tokenizer)


def test_the_user_chooses_between_tokenizers_that_fit(model):
    other = ScoredTokenizer([*tiny_tokenizer().pieces[:-1], "other"], tiny_tokenizer().scores)
    write_llama2c_tokenizer(model.with_name("other.bin"), other)
    with pytest.raises(UserError, match=r"Several tokenizers .*: other\.bin, tokenizer\.bin"):
        load_model(model)
    assert load_model(model, model.with_name("other.bin")).tokenizer.pieces == other.pieces


def test_only_a_folder_with_a_model_hides_a_known_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fables").mkdir()
    (tmp_path / "fables" / "fox.txt").write_text("The fox saw some grapes.")
    assert load_model("fables").name == "fables"
    write_tiny_model(tmp_path / "fables")
    assert load_model("fables").name == "tiny"


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            self.send_error(404)
            return
        body = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requests, server.cut_at = {}, [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path / "home"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


WEIGHTS = bytes(range(256)) * 40
FILE = HubFile("owner/repository", "small/model.bin", hashlib.sha256(WEIGHTS).hexdigest())
ADDRESS = "/owner/repository/resolve/main/small/model.bin"


def test_stories260k_is_downloaded_once(hub, stories260k, capfd):
    for name in ("stories260K.bin", "tok512.bin"):
        address = f"/karpathy/tinyllamas/resolve/main/stories260K/{name}"
        hub.files[address] = stories260k.with_name(name).read_bytes()
    assert (open_checkpoint("stories260K").shape, hub.requests) == (open_checkpoint(stories260k).shape, [])
    for _ in range(2):
        loaded = load_model("stories260K")
        assert (loaded.name, loaded.llama.shape) == ("stories260K", open_checkpoint(stories260k).shape)
        assert hub.requests == list(hub.files)
    assert capfd.readouterr().out == ""


def test_stories260k_with_other_contents_is_refused(hub, model):
    hub.files["/karpathy/tinyllamas/resolve/main/stories260K/stories260K.bin"] = model.read_bytes()
    with pytest.raises(UserError, match="wrong SHA-256"):
        load_model("stories260K")


def test_a_cached_file_is_fetched_again_only_when_damaged(hub, tmp_path):
    hub.files[ADDRESS] = WEIGHTS
    assert FILE.fetch() == FILE.fetch() == tmp_path / "home/cache/models/small/model.bin"
    assert len(hub.requests) == 1
    FILE.fetch().write_bytes(WEIGHTS[:-1])
    assert FILE.fetch().read_bytes() == WEIGHTS
    assert len(hub.requests) == 2


@pytest.mark.parametrize(
    ("files", "cut_at", "cause"),
    [
        ({}, None, "answered 404"),
        ({ADDRESS: b"other"}, None, "wrong SHA-256"),
        ({ADDRESS: WEIGHTS}, 99, "cut off"),
    ],
)
def test_a_failed_download_leaves_nothing_and_can_be_tried_again(hub, tmp_path, files, cut_at, cause):
    hub.files, hub.cut_at = files, cut_at
    with pytest.raises(UserError, match=f"(?s){hub.url}{ADDRESS}: .*{cause}.*HF_ENDPOINT"):
        FILE.fetch()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    hub.files, hub.cut_at = {ADDRESS: WEIGHTS}, None
    assert FILE.fetch().read_bytes() == WEIGHTS


@pytest.mark.parametrize("listening", [False, True])
def test_a_missing_or_silent_server_is_named(hub, monkeypatch, listening):
    monkeypatch.setattr(hub_module, "_TIMEOUT_S", 0.1)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        monkeypatch.setenv("HF_ENDPOINT", url)
        with pytest.raises(UserError, match=f"{url}{ADDRESS}: the server does not answer"):
            FILE.fetch()


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(UserError, match="Not a directory"):
        FILE.fetch()
