"""Trains the demo models and their tokenizer on a folder of books, one paragraph a line.

Needs espflock, torch and sentencepiece. docs/reference/performance.md gives the command and the results.
"""

import argparse
import io
import math
import string
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from torch import Tensor, nn
from torch.nn import functional

from espflock import demo
from espflock.data.examples import read_examples
from espflock.models.float_reference import FloatReference
from espflock.models.formats import llama2c
from espflock.models.formats.tokenizer_files import write_llama2c_tokenizer
from espflock.models.llama import Block, Floats, Llama, Shape
from espflock.models.tokenizer.scored import RESERVED_PIECES, ScoredTokenizer

SEED = 0
VOCABULARY = 512
CONTEXT = 256
SHORT_CONTEXT = 64
BATCH_TOKENS = 2048
HELD_OUT_SHARE = 0.05
WARM_UP_STEPS = 50


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    steps: int
    rate: float
    weight_decay: float
    dropout: float


RECIPES = {
    demo.FABLES.name: Recipe(Shape(64, 172, 5, 8, 4, 8, VOCABULARY, CONTEXT, True), 4800, 0.006, 0.2, 0.05),
    demo.FABLES_MINI.name: Recipe(Shape(32, 96, 1, 4, 2, 8, VOCABULARY, CONTEXT, True), 4000, 0.008, 0.03, 0),
}


def split_books(folder: Path) -> tuple[list[str], list[str]]:
    """The paragraphs to train on, and those held out: the end of each book."""
    training, held_out = [], []
    for book in sorted(folder.glob("*.txt")):
        lines = [example.text for example in read_examples(book)]
        cut = round(len(lines) * (1 - HELD_OUT_SHARE))
        training += lines[:cut]
        held_out += lines[cut:]
    return training, held_out


def train_tokenizer(lines: list[str]) -> ScoredTokenizer:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        character_coverage=1.0,
        required_chars=string.ascii_letters + string.digits,
        split_digits=True,
        normalization_rule_name="identity",
        max_sentence_length=max(len(line.encode()) for line in lines),
        num_threads=1,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    learned = [
        trained.id_to_piece(token).replace("▁", " ") for token in range(len(RESERVED_PIECES), VOCABULARY)
    ]
    return ScoredTokenizer(
        [*RESERVED_PIECES, *learned], [trained.get_score(token) for token in range(VOCABULARY)]
    )


def random_matrix(outputs: int, inputs: int, scale: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(outputs, inputs) * scale / math.sqrt(inputs))


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal, on (batch, heads, tokens, head size). PyTorch's own CPU kernel is slow for small heads."""
    _, heads, length, size = q.shape
    group = heads // k.shape[1]
    mask = torch.full((length, length), -math.inf).triu(1).repeat(group, 1)
    scores = torch.baddbmm(mask, q.reshape(-1, group * length, size) * size**-0.5, k.flatten(0, 1).mT)
    return (scores.softmax(-1) @ v.flatten(0, 1)).view(q.shape)


class TorchBlock(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.shape = shape
        self.dropout = nn.Dropout(dropout)
        kv_dim = shape.kv_heads * shape.head_size
        self.attention_gain = nn.Parameter(torch.ones(shape.dim))
        self.q = random_matrix(shape.dim, shape.dim)
        self.k = random_matrix(kv_dim, shape.dim)
        self.v = random_matrix(kv_dim, shape.dim)
        self.o = random_matrix(shape.dim, shape.dim, 0.1)
        self.feedforward_gain = nn.Parameter(torch.ones(shape.dim))
        self.gate = random_matrix(shape.hidden, shape.dim)
        self.up = random_matrix(shape.hidden, shape.dim)
        self.down = random_matrix(shape.dim, shape.hidden, 0.1)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        shape = self.shape

        def rope(heads: Tensor) -> Tensor:
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(-2)

        normed = functional.rms_norm(x, [shape.dim], self.attention_gain, shape.norm_epsilon)
        q, k, v = (
            (normed @ matrix.T).unflatten(-1, (-1, shape.head_size)).transpose(1, 2)
            for matrix in (self.q, self.k, self.v)
        )
        mixed = attend(rope(q), rope(k), v)
        x = x + self.dropout(mixed.transpose(1, 2).flatten(2) @ self.o.T)
        normed = functional.rms_norm(x, [shape.dim], self.feedforward_gain, shape.norm_epsilon)
        change: Tensor = self.dropout(
            functional.silu(normed @ self.gate.T).mul(normed @ self.up.T) @ self.down.T
        )
        return x + change


class TorchLlama(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = random_matrix(shape.vocabulary, shape.dim)
        self.blocks = nn.ModuleList(TorchBlock(shape, dropout) for _ in range(shape.layers))
        self.final_gain = nn.Parameter(torch.ones(shape.dim))
        speeds = shape.rope_base ** (-torch.arange(0, shape.head_size, 2) / shape.head_size)
        self.turns = torch.exp(1j * torch.outer(torch.arange(shape.max_context), speeds))

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.embedding)
        for block in self.blocks:
            x = block(x, self.turns[: tokens.shape[1]])
        return (
            functional.rms_norm(x, [self.shape.dim], self.final_gain, self.shape.norm_epsilon)
            @ self.embedding.T
        )

    def to_llama(self) -> Llama:
        def array(module: nn.Module, name: str) -> Floats:
            return np.array(module.get_parameter(name).detach().numpy(), np.float32)

        blocks = tuple(Block(*(array(block, field.name) for field in fields(Block))) for block in self.blocks)
        embedding = array(self, "embedding")
        return Llama(self.shape, embedding, blocks, array(self, "final_gain"), embedding)


def make_optimisers(model: TorchLlama, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices, and AdamW for the embedding and the gains."""
    matrices = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
    gains = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    others = [{"params": [model.embedding]}, {"params": gains, "weight_decay": 0.0}]
    return [
        torch.optim.Muon(matrices, recipe.rate, recipe.weight_decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, recipe.rate, betas=(0.9, 0.99), weight_decay=recipe.weight_decay),
    ]


def train(recipe: Recipe, tokens: list[int], start: int) -> Llama:
    torch.manual_seed(SEED)
    model = TorchLlama(recipe.shape, recipe.dropout)
    optimisers = make_optimisers(model, recipe)
    windows = torch.tensor(tokens).unfold(0, CONTEXT + 1, 1)
    openings = (windows[:, 0] == start).nonzero().flatten()
    for step in range(recipe.steps):
        # Short windows cost less, and every third step is enough to learn the far positions.
        context = SHORT_CONTEXT if step % 3 else CONTEXT
        count = BATCH_TOKENS // context
        # In use, a window begins either with the start token or in the middle of a long line.
        firsts = torch.randint(len(windows), (count,))
        firsts[: count // 8] = openings[torch.randint(len(openings), (count // 8,))]
        batch = windows[firsts, : context + 1]
        with torch.autocast("cpu", torch.bfloat16):
            loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        model.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = recipe.rate * min((step + 1) / WARM_UP_STEPS, 1 - step / recipe.steps)
            optimiser.step()
        if step % 250 == 0:
            print(f"step {step} of {recipe.steps}: loss {loss.item():.3f}", flush=True)
    return model.to_llama()


def bits_per_byte(llama: Llama, tokenizer: ScoredTokenizer, lines: list[str]) -> float:
    """Over the paragraphs end to end, in full windows. A paragraph's end counts as one byte."""
    tokens = [*join_lines(lines, tokenizer), tokenizer.start]
    reference = FloatReference(llama)
    windows = (tokens[first : first + CONTEXT + 1] for first in range(0, len(tokens) - 1, CONTEXT))
    nats = sum(float(reference.score(window)[0].sum()) for window in windows)
    return nats / math.log(2) / sum(len(line.encode()) + 1 for line in lines)


def join_lines(lines: list[str], tokenizer: ScoredTokenizer) -> list[int]:
    return [token for line in lines for token in tokenizer.encode(line)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="a folder of .txt files")
    parser.add_argument("output", type=Path, help="the folder to write the models and the tokenizer into")
    arguments = parser.parse_args()
    training, held_out = split_books(arguments.books)
    if not held_out:
        parser.error(f"{arguments.books} holds no .txt file of more than ten lines")
    torch.set_num_threads(1)
    arguments.output.mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer(training)
    write_llama2c_tokenizer(arguments.output / demo.FABLES_TOKENIZER.name, tokenizer)
    tokens = join_lines(training, tokenizer)
    print(f"{len(tokens):,} training tokens")
    for name, recipe in RECIPES.items():
        llama = train(recipe, tokens, tokenizer.start)
        llama2c.write_model(arguments.output / name, llama)
        print(f"{name}: {bits_per_byte(llama, tokenizer, held_out):.3f} bits a byte held out", flush=True)


if __name__ == "__main__":
    main()
