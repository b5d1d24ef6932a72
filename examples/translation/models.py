"""The architectures. Each has `encode`, `decode` for teacher forcing, and `step` for search."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import recurra
from recurra.nn import LSTM, AdditiveAttention, AttentionDecoder, LuongAttention

from .data import PAD, Batch

HEADS = 4


@dataclass(frozen=True)
class Design:
    architecture: str
    width: int
    encoder_layers: int
    decoder_layers: int
    dropout: float
    transparent: bool


class Translator(nn.Module):
    """The embeddings, the encoder's stack, and what the decoder is shown of it."""

    encoder: nn.ModuleList

    def __init__(self, design: Design, words: tuple[int, int], memories: int) -> None:
        super().__init__()
        self.width, self.memories = design.width, memories
        self.source, self.target = (nn.Embedding(count, design.width) for count in words)
        for embedding in (self.source, self.target):
            nn.init.normal_(embedding.weight, std=design.width**-0.5)
        self.dropout, self.bias = nn.Dropout(design.dropout), nn.Parameter(torch.zeros(words[1]))
        self.mix = None
        if design.transparent:
            self.mix = recurra.nn.TransparentAttention(design.encoder_layers + 1, memories)
        self.layers: list[Tensor] = []  # of the last call, for their gradients

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        return self.dropout(table(tokens) * self.width**0.5)

    def encode_layer(self, index: int, x: Tensor, lengths: Tensor) -> Tensor:
        raise NotImplementedError

    def encoded(self, source: Tensor) -> tuple[list[Tensor], Tensor]:
        """A tensor for each of the decoder's attentions, and the lengths."""
        lengths, self.layers = (source != PAD).sum(1), [self.embed(self.source, source)]
        for index in range(len(self.encoder)):
            self.layers.append(self.encode_layer(index, self.layers[-1], lengths))
        mixed = self.mix(self.layers) if self.mix else [self.layers[-1]] * self.memories
        return list(mixed), lengths

    def encode(self, source: Tensor, beams: int = 1) -> tuple[Any, Any]:
        """The memory, and the first state of each beam."""
        raise NotImplementedError

    def decode(self, tokens: Tensor, memory: Any, state: Any) -> tuple[Tensor, Tensor]:
        """From (B, T) tokens, the features and the (B, T, K) alignment."""
        raise NotImplementedError

    def step(self, token: Tensor, memory: Any, state: Any, parents: Tensor) -> tuple[Tensor, Any]:
        """Each row continues the row of `state` that is its parent. Gives features and state."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.target.weight, self.bias)

    def forward(self, batch: Batch, smoothing: float = 0.0) -> Tensor:
        """The mean loss of a target token."""
        features, real = (
            self.decode(batch.teacher, *self.encode(batch.source))[0],
            batch.target != PAD,
        )
        logits = self.logits(self.dropout(features[real]))
        return nn.functional.cross_entropy(logits, batch.target[real], label_smoothing=smoothing)


class Recurrent(Translator):
    """A bidirectional LSTM under Bahdanau's or Luong's decoder; or RNMT+, which has norms,
    residuals and several heads, and whose upper decoder layers are given the context."""

    def __init__(self, design: Design, words: tuple[int, int]) -> None:
        super().__init__(design, words, 1)
        size, self.rnmt = design.width, design.architecture == "rnmt"
        cell: dict[str, Any] = {"layer_norm": "per_gate", "output_tanh": False} if self.rnmt else {}
        self.encoder = nn.ModuleList(
            LSTM(size, size // 2, batch_first=True, bidirectional=True, **cell)
            for _ in range(design.encoder_layers)
        )
        style = "luong" if design.architecture == "luong" else "bahdanau"
        attention = (
            LuongAttention(size, size, "general")
            if style == "luong"
            else AdditiveAttention(size, size, size, HEADS if self.rnmt else 1)
        )
        fed = 1 if self.rnmt else design.decoder_layers
        self.decoder = AttentionDecoder(size, size, attention, "lstm", style, fed, **cell)
        self.upper = nn.ModuleList(
            LSTM(2 * size, size, batch_first=True, **cell)
            for _ in range(design.decoder_layers - fed)
        )
        self.norm = nn.LayerNorm(size) if self.rnmt else nn.Identity()
        self.bridge, self.readout = nn.Linear(size, size), nn.Linear(3 * size, size)

    def encode_layer(self, index: int, x: Tensor, lengths: Tensor) -> Tensor:
        output = self.dropout(self.encoder[index](x, lengths=lengths)[0].contiguous())
        return x + output if self.rnmt and index else output

    def encode(self, source: Tensor, beams: int = 1) -> tuple[Any, Any]:
        (memory,), lengths = self.encoded(source)
        memory = self.norm(memory)
        mean = (memory * (source != PAD)[..., None]).sum(1) / lengths[:, None]
        h = self.bridge(mean).tanh().repeat_interleave(beams, 0)
        state = recurra.nn.DecoderState(h.expand(self.decoder.num_layers, -1, -1))
        return self.decoder.prepare(memory, lengths), [state, *[None] * len(self.upper)]

    def _finish(self, x: Tensor, h: Tensor, weights: Tensor, memory: Any, upper: Any) -> Any:
        """`x` and `h` are (N, T, width), and `weights` (B, [heads,] N / B * T, K)."""
        context = (weights @ memory.values).transpose(1, -2).reshape(h.shape)
        states = []
        for layer, state in zip(self.upper, upper, strict=True):
            output, state = layer(torch.cat([h, context], -1), state)
            h = h + self.dropout(output)
            states.append(state)
        return self.readout(torch.cat([h, context, x], -1)).tanh(), states

    def decode(self, tokens: Tensor, memory: Any, state: Any) -> tuple[Tensor, Tensor]:
        x = self.embed(self.target, tokens)
        h, _, weights = self.decoder(x, memory, state=state[0])
        features, _ = self._finish(x, h, weights, memory, state[1:])
        return features, weights.mean(1) if self.rnmt else weights

    def step(self, token: Tensor, memory: Any, state: Any, parents: Tensor) -> tuple[Tensor, Any]:
        x = self.embed(self.target, token)
        h, first, weights = self.decoder.step(x, memory, state=state[0].select(parents))
        upper = [own and tuple(part[:, parents] for part in own) for own in state[1:]]
        by_sentence = weights.unflatten(0, (len(memory.values), -1)).transpose(1, -2)
        features, upper = self._finish(x[:, None], h[:, None], by_sentence, memory, upper)
        return features[:, 0], [first, *upper]


class Block(nn.Module):
    """A post-norm layer: attention to itself, in a decoder also to a memory, then a perceptron."""

    def __init__(self, size: int, dropout: float, attentions: int) -> None:
        super().__init__()
        self.attentions = nn.ModuleList(
            recurra.nn.MultiheadAttention(size, HEADS, batch_first=True) for _ in range(attentions)
        )
        self.perceptron = nn.Sequential(
            nn.Linear(size, 4 * size), nn.ReLU(), nn.Linear(4 * size, size)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(attentions + 1))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, padding: Tensor, memory: Tensor | None = None) -> Any:
        """Gives the output and, with a memory, the weights on that."""
        masks: dict[str, Tensor] = {"key_padding_mask": padding}
        if memory is not None:
            masks = {"attn_mask": padding.new_ones(x.shape[1], x.shape[1]).triu(1)}
        found, weights = self.attentions[0](x, x, x, need_weights=False, **masks)
        x = self.norms[0](x + self.dropout(found))
        if memory is not None:  # a sentence's beams are all its queries
            queries = x.reshape(len(memory), -1, x.shape[-1])
            found, weights = self.attentions[1](queries, memory, memory, padding)
            x = self.norms[1](x + self.dropout(found.reshape(x.shape)))
        return self.norms[-1](x + self.dropout(self.perceptron(x))), weights


class Transformer(Translator):
    def __init__(self, design: Design, words: tuple[int, int]) -> None:
        super().__init__(design, words, design.decoder_layers)
        self.encoder, self.decoder = (
            nn.ModuleList(Block(design.width, design.dropout, attentions) for _ in range(count))
            for count, attentions in ((design.encoder_layers, 1), (design.decoder_layers, 2))
        )

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        rates = torch.logspace(0, -4, self.width // 2, device=tokens.device)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * rates
        return super().embed(table, tokens) + torch.cat([angles.sin(), angles.cos()], -1)

    def encode_layer(self, index: int, x: Tensor, lengths: Tensor) -> Tensor:
        padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
        return self.encoder[index](x, padding)[0]

    def encode(self, source: Tensor, beams: int = 1) -> tuple[Any, Any]:
        """The state is the tokens so far."""
        return (self.encoded(source)[0], source == PAD), source.new_empty(len(source) * beams, 0)

    def decode(self, tokens: Tensor, memory: Any, state: Any) -> tuple[Tensor, Tensor]:
        x = self.embed(self.target, tokens)
        for block, own in zip(self.decoder, memory[0], strict=True):
            x, weights = block(x, memory[1], own)
        return x, weights

    def step(self, token: Tensor, memory: Any, state: Any, parents: Tensor) -> tuple[Tensor, Any]:
        tokens = torch.cat([state[parents], token[:, None]], 1)
        return self.decode(tokens, memory, None)[0][:, -1], tokens


def build(design: Design, words: tuple[int, int]) -> Translator:
    return (Transformer if design.architecture == "transformer" else Recurrent)(design, words)
