"""Small byte-level tokenizers in the manner of published ones, and chat models that have them."""

import functools
import json

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from espflock.demo import SHIP_LOG
from espflock.models.formats import hugging_face
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer

SIZE = 1024
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>", "<t", "   "]  # found before any merge, but not special
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MIXED = (
    "I'm sure they'RE here; we've 12345 of it's O'Neill's don'T. Zoë naïve ½²٣ Ⅷ 三十 Привет κόσμος हिन्दी "
    "বাংলা ภาษาไทย 한국어 🦊👍🏽 ...!!\n\n  \t x\r\n\r\n    y \u00a0\u3000 (a) --\n"
)

# As Qwen2.5's does, it writes a system message of its own, and no start token.
CHATML = r"""
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nHelp.<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
# As Qwen3's does, it writes reasoning only in the last answer.
REASONING = r"""
{%- for turn in messages %}
  {{- '<|im_start|>' + turn.role + '\n' }}
  {%- if turn.role == 'assistant' and loop.last %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
  {{- turn.content.split('</think>')[-1].lstrip('\n') + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' + '<think>\n\n</think>\n\n' * (enable_thinking is false) }}
{%- endif %}"""


def _cutting(kind):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in ("gpt2", "smollm"))
    first = {
        "smollm": pre_tokenizers.Digits(individual_digits=True),
        "llama3": pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated"),
        "qwen": pre_tokenizers.Split(Regex(LLAMA3_WORDS.replace("{1,3}", "")), "isolated"),
    }
    return pre_tokenizers.Sequence([first[kind], as_bytes]) if kind in first else as_bytes


@functools.cache
def _trained():
    """On pieces that span words, so that a wrong cut shows in the ids."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZE - len(ADDED),
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=8,
        show_progress=False,
    )
    library.train_from_iterator([*SHIP_LOG.read_text().splitlines()[:40], *[MIXED] * 9], trainer)
    return library.to_str()


def byte_level(kind):
    """`kind` is gpt2, smollm, llama3 or qwen."""
    library = tokenizers.Tokenizer.from_str(_trained())
    library.pre_tokenizer, library.decoder = _cutting(kind), decoders.ByteLevel()
    library.model.ignore_merges = kind == "llama3"
    if kind == "qwen":
        library.normalizer = normalizers.NFC()
        library.add_tokens([AddedToken(name, normalized=False) for name in ADDED])
    return library


def write_byte_level_model(folder, kind="qwen", template=CHATML, **shape):
    """Its files name no start token, and leave the end of a turn out of the end tokens."""
    folder.mkdir(exist_ok=True)
    hugging_face.write_model(folder, random_llama(tiny_shape(vocabulary=SIZE, **shape)), tiny_tokenizer())
    config = json.loads((folder / "config.json").read_text()) | {"bos_token_id": 0, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))
    byte_level(kind).save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return folder
