import hashlib
import http.server
import json
import pickle
import struct
import threading
from dataclasses import astuple, replace
from urllib.parse import unquote

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from espflock import api
from espflock.errors import UserError
from espflock.models.catalog import load_model, open_checkpoint
from espflock.models.formats import hugging_face
from espflock.models.formats.tokenizer_files import write_llama2c_tokenizer
from espflock.models.tokenizer.conversion import as_json
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer

LLAMA = random_llama(tiny_shape(head_size=12, rope_base=5e5, norm_epsilon=1e-6, tied=False))
TOKENIZER = as_json(tiny_tokenizer())


def write_folder(folder, llama=LLAMA):
    folder.mkdir(exist_ok=True)
    hugging_face.write_model(folder, llama, TOKENIZER)
    TOKENIZER.library.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "tiny-1.5")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def take_tensors(folder):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    return tensors


def assert_same(llama, expected=LLAMA):
    np.testing.assert_equal(astuple(llama), astuple(expected))


@pytest.mark.parametrize("name", ["", "config.json", "model.safetensors"])
def test_a_folder_or_a_file_in_it(folder, name):
    model = load_model(folder / name)
    assert_same(model.llama)
    assert (model.name, model.hugging_face) == ("tiny-1.5", str(folder))


def test_each_head_is_stored_as_two_halves(folder):
    stored = take_tensors(folder)["model.layers.0.self_attn.k_proj.weight"]
    np.testing.assert_array_equal(stored[[12, 18, 13, 19]], LLAMA.blocks[0].k[12:16])


def test_shards(folder):
    tensors = take_tensors(folder) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(6, np.float32)}
    places = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        safetensors.numpy.save_file({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(load_model(folder).llama)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UserError, match=r"Cannot read .*00002-of"):
        load_model(folder)


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_16_bit_weights(folder, kind):
    header, data = {}, b""
    for name, tensor in take_tensors(folder).items():
        short = tensor.astype("<f2") if kind == "F16" else (tensor.view("<u4") >> 16).astype("<u2")
        offsets = [len(data), len(data := data + short.tobytes())]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    np.testing.assert_allclose(load_model(folder).llama.blocks[1].q, LLAMA.blocks[1].q, rtol=2**-7, atol=1e-7)


@pytest.mark.parametrize("kept", [["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_head_under_either_name(tmp_path, kept):
    tensors = take_tensors(write_folder(tmp_path, tied := random_llama()))
    table = tensors.pop("model.embed_tokens.weight")
    safetensors.numpy.save_file(
        tensors | {f"{name}.weight": table for name in kept}, tmp_path / "model.safetensors"
    )
    assert_same(load_model(tmp_path).llama, tied)


def test_the_keys_of_transformers_5(folder):
    configure(folder, rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 777})
    assert open_checkpoint(folder).shape == replace(LLAMA.shape, rope_base=777)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert load_model(folder).tokenizer.encode("ab é") == TOKENIZER.encode("ab é")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, 'another architecture .*"gpt2"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "code of its own"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_act": "gelu"}, "another activation .*gelu"),
        ({"mlp_bias": True}, "biases .*mlp_bias"),
        ({"num_local_experts": 4}, "experts"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"sliding_window": 64}, "sliding-window"),
        ({"rope_scaling": {"type": "mrope"}}, "a kind of RoPE scaling .*mrope"),
        ({"rope_scaling": {"type": ["yarn"]}}, "a kind of RoPE scaling"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 2}}, "unknown setting of RoPE .*mscale"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "scaling by zero"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "one number for each pair"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "lacks `low_freq_factor`"),
        ({"attention_bias": True}, "lacks the tensor .*bias"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layers without full attention"),
        ({"model_type": "qwen2", "architectures": [], "use_sliding_window": True}, "sliding-window"),
        ({"model_type": "qwen3", "architectures": [], "attention_bias": True}, "both biases and norms"),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        ({"hidden_size": "32"}, 'has "32" for `hidden_size`'),
        ({"tie_word_embeddings": "no"}, "true or false"),
        ({"num_hidden_layers": 10**9}, "1 to 1,024"),
        ({"num_hidden_layers": 1}, "unknown tensor .*layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor .*layers.2"),
        ({"intermediate_size": 50}, "do not belong together"),
        ({"vocab_size": 700000}, "vocabulary is 700000"),
        ({"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 32}, "loads at most"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, changes, cause):
    configure(folder, **changes)
    with pytest.raises(UserError, match=cause):
        load_model(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{name} is (truncated|not valid)"):
        load_model(folder)


def test_a_pickle_is_never_opened(folder):
    class Trap:
        def __reduce__(self):
            return (folder / "sprung").touch, ()

    take_tensors(folder)
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    assert open_checkpoint(folder).shape == LLAMA.shape
    for path, cause in ((folder, "never opens a PyTorch file"), (folder / "pytorch_model.bin", "pickle")):
        with pytest.raises(UserError, match=cause):
            load_model(path)
    assert not (folder / "sprung").exists()


def test_a_vocabulary_may_be_rounded_up_but_not_down(tmp_path):
    tokenizer = load_model(write_folder(tmp_path, random_llama(tiny_shape(vocabulary=336)))).tokenizer
    assert tokenizer.decode([*tokenizer.encode("ab"), 335]) == "ab"
    for size in (300, 640):
        with pytest.raises(UserError, match=f"has 320 tokens, but .* has {size}"):
            load_model(write_folder(tmp_path, random_llama(tiny_shape(vocabulary=size))))


def test_the_tokenizers_own_marks_come_before_the_ids_in_config_json(folder):
    configure(folder, bos_token_id=100, eos_token_id=101)
    with pytest.raises(UserError, match="names a token that starts or ends"):
        load_model(folder)
    marks = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(marks))
    tokenizer = load_model(folder).tokenizer
    assert (tokenizer.start, tokenizer.end, tokenizer.end_tokens) == (1, 2, {1, 2})


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of Hugging Face's interface as its client needs, with one repository."""

    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        name, status, headers = unquote(self.path.partition("?")[0].rpartition("/")[2]), 200, {}
        if "/owner/gated" in self.path:
            status, body, headers = 403, b"", {"X-Error-Code": "GatedRepo"}
        elif "/owner/tiny" not in self.path:
            status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in self.path:
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(rows).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/tiny", "sha": "c" * 40, "siblings": siblings}).encode()
        elif name in files:
            body = files[name]
            self.server.fetched.add(name)
        else:
            status, body, headers = 404, b"", {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        headers |= {
            "X-Repo-Commit": "c" * 40,
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
        }
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched = folder, set()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_name_fetches_only_what_is_needed(hub, folder):
    (folder / "pytorch_model.bin").write_bytes(b"never")
    assert (open_checkpoint("owner/tiny").shape, hub.fetched) == (LLAMA.shape, {"config.json"})
    model = load_model("owner/tiny")
    assert_same(model.llama)
    assert (model.name, model.hugging_face) == ("tiny", "owner/tiny")
    assert hub.fetched == {"config.json", "model.safetensors", "tokenizer.json"}


def test_a_mistyped_path_is_not_taken_for_a_hub_name(hub, tmp_path):
    with pytest.raises(
        UserError, match="no file or folder 'modles/tiny' here, and Hugging Face has no public"
    ):
        load_model("modles/tiny")
    (tmp_path / "owner").mkdir()
    (tmp_path / "models/tiny").mkdir(parents=True)
    for name in (
        "owner/tiny",
        "modles/tiny",
        "other/tiny.gguf",
        "./other/tiny",
        "a/b/c",
        "../tiny",
        "~/tiny",
    ):
        with pytest.raises(UserError, match="There is no model file or folder named"):
            load_model(name)
    assert not hub.fetched
    assert open_checkpoint("hf:owner/tiny").shape == LLAMA.shape


def test_a_repository_in_another_layout_is_named(hub, folder):
    (folder / "config.json").unlink()
    with pytest.raises(UserError, match=r"has no config\.json"):
        open_checkpoint("owner/tiny")


def test_the_shards_that_an_index_names_are_fetched(hub, folder):
    tensors = take_tensors(folder)
    places = {name: f"part[{number % 2}].safetensors" for number, name in enumerate(tensors)}
    for file in {*places.values(), "model-1-of-1.safetensors"}:
        safetensors.numpy.save_file({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(load_model("owner/tiny").llama)
    assert "model-1-of-1.safetensors" not in hub.fetched


def test_an_outage_is_not_blamed_on_the_model(hub, monkeypatch):
    def load(offline):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        return load_model("owner/tiny")

    for _ in ("with nothing in the cache", "with the config.json that `plan` leaves there"):
        with pytest.raises(UserError, match=r"^Hugging Face did not deliver owner/tiny .*\nTry again"):
            load(offline=True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        open_checkpoint("owner/tiny")
    load(offline=False)
    assert_same(load(offline=True).llama)


@pytest.mark.parametrize("name", ["owner/private", "owner/gated"])
def test_a_model_that_needs_a_login_names_the_token(hub, name):
    with pytest.raises(UserError, match="HF_TOKEN"):
        open_checkpoint(name)


@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "tokenizer.bin"])
@pytest.mark.parametrize(
    ("own", "generating"), [([2, 13], None), ([13, 2], [13, 2]), (2, [2, 13]), (2, 13), (2, [2.0, 13.0])]
)
def test_an_ordinary_token_may_end_a_text_and_is_still_text(folder, tokenizer, own, generating):
    write_llama2c_tokenizer(folder / "tokenizer.bin", tiny_tokenizer())
    configure(folder, eos_token_id=own)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": generating}))
    loaded = load_model(folder, folder / tokenizer).tokenizer
    assert loaded.end_tokens == {1, 2, 13}
    assert 13 in (ids := loaded.encode("a\nb")) and loaded.decode(ids) == "a\nb"


def test_generating_stops_at_a_second_end_token(folder):
    def written():
        return api.generate(folder, where=api.Where(reference=True), temperature=0, tokens=6)["tokens"]

    tokens = written()
    configure(folder, eos_token_id=[2, tokens[3]])
    assert written() == tokens[: tokens.index(tokens[3])]


def test_an_end_token_that_is_no_id_is_refused(folder):
    configure(folder, eos_token_id=[2, "13"])
    with pytest.raises(UserError, match="`eos_token_id`, which must be a token's id"):
        load_model(folder)
