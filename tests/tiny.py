"""Small random models for tests, in memory or in llama2.c's files."""

import itertools
import json
import string
from dataclasses import replace

import numpy as np

from espflock.models.formats import hugging_face, llama2c
from espflock.models.formats.tokenizer_files import write_llama2c_tokenizer
from espflock.models.llama import BLOCKS, Block, Llama, Shape, block_sizes
from espflock.models.tokenizer.conversion import as_json
from espflock.models.tokenizer.scored import RESERVED_PIECES, ScoredTokenizer

SHAPE = Shape(
    dim=32, hidden=48, layers=2, heads=4, kv_heads=2, head_size=8, vocabulary=320, max_context=128, tied=True
)


def tiny_shape(**changes):
    """SHAPE with some fields changed. Unless given, the head size follows from the width."""
    shape = replace(SHAPE, **changes)
    return replace(shape, head_size=changes.get("head_size", shape.dim // shape.heads))


def random_llama(shape=SHAPE, seed=0):
    """Each product keeps its input's size, so every stage has a say in the logits."""
    rng = np.random.default_rng(seed)

    def matrix(outputs, inputs):
        return rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float32)

    def gain():
        return rng.uniform(0.5, 1.5, shape.dim).astype(np.float32)

    q_dim, kv_dim = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    blocks = tuple(
        Block(
            attention_gain=gain(),
            q=matrix(q_dim, shape.dim),
            k=matrix(kv_dim, shape.dim),
            v=matrix(kv_dim, shape.dim),
            o=matrix(shape.dim, q_dim),
            feedforward_gain=gain(),
            gate=matrix(shape.hidden, shape.dim),
            up=matrix(shape.hidden, shape.dim),
            down=matrix(shape.dim, shape.hidden),
        )
        for _ in range(shape.layers)
    )
    if shape.attention != Shape.attention:
        more = {name: size for name, size in block_sizes(shape).items() if not hasattr(blocks[0], name)}

        def vector(name):
            values = rng.normal(0, 0.5, more[name]) if "bias" in name else rng.uniform(0.5, 1.5, more[name])
            return values.astype(np.float32)

        blocks = tuple(BLOCKS[shape.attention](**vars(b), **{n: vector(n) for n in more}) for b in blocks)
    embedding = matrix(shape.vocabulary, shape.dim)
    classifier = embedding if shape.tied else matrix(shape.vocabulary, shape.dim)
    return Llama(shape, embedding, blocks, gain(), classifier)


def tiny_tokenizer(size=SHAPE.vocabulary):
    """After the 259 reserved pieces: the space, the lower-case letters, then longer runs of them."""
    if size < len(RESERVED_PIECES):
        raise ValueError(f"a llama2.c tokenizer has at least {len(RESERVED_PIECES)} pieces")
    letters = string.ascii_lowercase
    runs = (
        "".join(run)
        for more in itertools.count()
        for run in itertools.product(" " + letters, *[letters] * more)
    )
    pieces = [*RESERVED_PIECES, *itertools.islice(runs, size - len(RESERVED_PIECES))]
    return ScoredTokenizer(pieces, [-float(token) for token in range(size)])


def write_tiny_model(folder, shape=SHAPE, seed=0):
    """Writes tiny.bin and its tokenizer.bin into `folder`, and returns the path of the model."""
    folder.mkdir(parents=True, exist_ok=True)
    llama2c.write_model(folder / "tiny.bin", random_llama(shape, seed))
    write_llama2c_tokenizer(folder / "tokenizer.bin", tiny_tokenizer(shape.vocabulary))
    return folder / "tiny.bin"


def write_gguf(path, llama, tokenizer=None, kind="F32", settings=None, tensors=None):
    """`tokenizer` is a ScoredTokenizer. `settings` and `tensors` add or replace entries; None removes one."""
    import gguf

    from espflock.models.formats.checkpoint import named_tensors
    from espflock.models.formats.gguf_model import NAMING

    shape = llama.shape
    values = {
        "llama.context_length": shape.max_context,
        "llama.embedding_length": shape.dim,
        "llama.feed_forward_length": shape.hidden,
        "llama.block_count": shape.layers,
        "llama.attention.head_count": shape.heads,
        "llama.attention.head_count_kv": shape.kv_heads,
        "llama.attention.key_length": shape.head_size,
        "llama.attention.value_length": shape.head_size,
        "llama.attention.layer_norm_rms_epsilon": shape.norm_epsilon,
        "llama.rope.freq_base": shape.rope_base,
    }
    if tokenizer:
        values |= {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": [piece.replace(" ", "\u2581") for piece in tokenizer.pieces],
            "tokenizer.ggml.scores": list(tokenizer.scores),
            "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (tokenizer.size - 259),
        }
    own = (settings or {}).get("general.architecture", "llama")
    values = {key.replace("llama.", f"{own}.", 1): value for key, value in values.items()} | (settings or {})
    writer = gguf.GGUFWriter(path, values.pop("general.architecture", own))
    for key, value in values.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (named_tensors(llama, NAMING) | (tensors or {})).items():
        if tensor is not None:
            stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


CHAT_TEMPLATE = """{% for turn in messages %}
{% generation %}{{ bos_token + turn.role + ' ' + turn.content | trim + eos_token }}{% endgeneration %}
{% endfor %}"""


def write_chat_model(folder, kind, template=CHAT_TEMPLATE):
    """`kind` is "gguf", or the file of a Hugging Face folder that holds the template."""
    llama, tokenizer = random_llama(), tiny_tokenizer()
    if kind == "gguf":
        write_gguf(folder / "chat.gguf", llama, tokenizer, settings={"tokenizer.chat_template": template})
        return folder / "chat.gguf"
    hugging_face.write_model(folder, llama, tokenizer)
    as_json(tokenizer).library.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    if kind == "chat_template.jinja":
        (folder / kind).write_text(template)
    else:
        config["chat_template"] = [{"name": "default", "template": template}]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
