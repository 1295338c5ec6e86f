"""The GPT. Weights are fp32; activations and matrix products use `dtype`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import engine
from .ahead import look_ahead
from .attention import KVCache, Mask
from .base import Model
from .config import ModelConfig
from .first_values import vary_with_depth
from .hints import Hints
from .kernels.choice import Kernels
from .kernels.cross_entropy import softcap
from .kernels.rotary import rotary_angles
from .layers import GPT2_STD, Block, Linear, Norm, normal, scalars
from .loss import chunk_loss, head_loss
from .ngrams import Found, NgramTables, ngram_hashes
from .pointer import Pointer
from .sampler import Candidates

VOCAB_MULTIPLE = 64  # tables and the head are padded to this, for aligned matrix products


class Embedded(NamedTuple):
    """What is looked up for each position: [rows, time, width] from each table."""

    inputs: list[Tensor]
    ngrams: Found
    values: list[Tensor]
    hints: list[tuple[Tensor, Tensor]]


class GPT(Model):
    ROLES = dict.fromkeys(["token", "position", "values"], "embedding") | {"ngrams": "ngram", "head": "head"}
    angles: Tensor

    def __init__(self, config: ModelConfig, vocab_size: int, context: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(config, vocab_size, context, dtype)
        self.config, self.vocab_size, self.context, self.dtype = config, vocab_size, context, dtype
        self.end_of_text = vocab_size - 1  # which opens a document. Set it if the tokenizer has it elsewhere
        rows, width, std = vocab_size + -vocab_size % VOCAB_MULTIPLE, config.width, 1 if config.zero_init else GPT2_STD
        self.token = None if config.tie_head else normal(rows, width, std=std)
        positions = max(context, config.position_rows)
        self.position = normal(positions, width, std=std) if config.positions == "learned" else None
        self.values = nn.ParameterList(normal(rows, config.kv_width, std=0.1) for _ in range(config.value_embeddings))
        self.ngrams = NgramTables(config, width)
        self.hints = Hints(config)
        self.input_norm = Norm(config) if config.zero_init else nn.Identity()
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        vary_with_depth(self.blocks, config)
        self.skip_mix = scalars([1.0] * (config.layers // 2)) if config.skips and config.layers > 1 else None
        self.ngram_mix = scalars(0.1) if config.ngrams > 1 else None
        self.norm = Norm(config)
        head_std = 0 if config.zero_init and not config.tie_head else GPT2_STD
        self.head = Linear(rows, width, bias=config.bias and config.head_bias, std=head_std)
        self.pointer = Pointer(width, config.pointer) if config.pointer else None
        self.register_buffer("angles", rotary_angles(context, config.head_size, config.rope_theta), persistent=False)
        self.kernels, self.chunk_loss = Kernels(), chunk_loss

    def forward(
        self,
        ids: Tensor,
        targets: Tensor,
        window: int = 0,
        candidates: Candidates | None = None,
        segments: int = 0,
        ahead: Tensor | None = None,
    ) -> Tensor:
        """The cross-entropy of `targets` given `ids`, both [rows, time], summed. A target of -1 is not scored.

        `ahead` has weights with which the tokens after each target are scored too.
        """
        x = self.hidden_states(ids, window, None, segments, self.kernels)
        return self.loss(x, targets, candidates, self.copies(x, ids, targets, self.config.pointer_window), ahead)

    def documents(self, ids: Tensor) -> Tensor:
        """The number of each token's document. End-of-text opens one."""
        opens = ids == self.end_of_text if self.config.document_mask else torch.zeros_like(ids)
        return opens.cumsum(1, dtype=torch.int32)

    def hidden_states(
        self, ids: Tensor, window: int, caches: list[KVCache] | None, segments: int, kernels: Kernels
    ) -> Tensor:
        """What the head reads, [rows, time, width], for the positions of `ids` that `caches` do not hold yet."""
        start = len(caches[0]) if caches else 0
        documents, angles = self.documents(ids), self.angles[:, start : ids.size(1)]
        mask = self.mask(documents, window, start, segments or self.segments(ids))
        embedded = self.embed(ids, documents, start)
        # Our layers cast their own weights. Autocast does it for PyTorch's, and for a bare matrix.
        bf16 = self.dtype == torch.bfloat16
        with torch.autocast("cuda" if ids.is_cuda else "cpu", torch.bfloat16, enabled=bf16, cache_enabled=False):
            return self.trunk(embedded, angles, mask, caches, kernels).to(self.dtype)

    def embed(self, ids: Tensor, documents: Tensor, start: int) -> Embedded:
        """This stays outside the compiled graph, whose gradients would be as large as the tables."""
        hashes = ngram_hashes(ids, max(self.config.ngrams, self.config.recall))
        index = self.table_rows(ids, hashes)

        def read(*attributes: str) -> list[Tensor]:
            names = [name for name in index if name.partition(".")[0] in attributes]
            return [F.embedding(index[n][:, start:], self.get_parameter(n), sparse=n in self.sparse) for n in names]

        tied = [F.embedding(ids[:, start:], self.head.weight)] if self.token is None else []
        hints = self.hints.find(ids, hashes, documents, self.head.weight, start)
        ngrams = self.ngrams.find([index[f"ngrams.{i}"] for i in range(len(self.ngrams))], ids, start)
        return Embedded(tied + read("token", "position"), ngrams, read("values"), hints)

    def trunk(
        self, embedded: Embedded, angles: Tensor, mask: Mask, caches: list[KVCache] | None, kernels: Kernels
    ) -> Tensor:
        x, x0, ngrams, values, hints = self.stem(embedded)
        outputs: list[Tensor] = []
        for i, block in enumerate(self.blocks):
            if self.skip_mix is not None and (mirror := len(self.blocks) - 1 - i) < len(self.skip_mix):
                x = self.skip(x, self.skip_mix[mirror], outputs[mirror])
            x = block(x, x0, ngrams, values[i % len(values)], angles, mask, caches[i] if caches else None, kernels)
            outputs.append(x)
        return self.finish(x, ngrams, hints)

    def stem(self, embedded: Embedded) -> tuple[Tensor, Tensor, Tensor, list[Tensor], list[Tensor]]:
        hints = self.hints.directions(embedded.hints, self.dtype)
        x0 = self.input_norm(sum(embedded.inputs[1:], embedded.inputs[0]))
        x, x0 = self.hints.add_to_input(x0, hints).to(self.dtype), x0.to(self.dtype)
        ngrams = self.ngrams.combine(embedded.ngrams, self.dtype) if embedded.ngrams else x0
        return x, x0, ngrams, [values.to(self.dtype) for values in embedded.values] or [x0], hints

    def skip(self, x: Tensor, weight: Tensor, earlier: Tensor) -> Tensor:
        return x + weight * earlier

    def finish(self, x: Tensor, ngrams: Tensor, hints: list[Tensor]) -> Tensor:
        if self.ngram_mix is not None:
            x = x + self.ngram_mix * ngrams
        return self.hints.add_to_output(self.norm(x), hints)

    def copies(self, x: Tensor, ids: Tensor, targets: Tensor, window: int = 0) -> Tensor | None:
        """What `loss` needs from the pointer, if there is one."""
        window = window or self.config.pointer_val_window
        return self.pointer(x, ids, targets, self.documents(ids), window) if self.pointer else None

    def loss(
        self,
        x: Tensor,
        targets: Tensor,
        candidates: Candidates | None,
        copies: Tensor | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        x, weight, bias, cap = x.flatten(0, 1), self.head.weight, self.head.bias, self.config.cap
        columns = len(weight) if self.config.score_padding and candidates is None else self.vocab_size
        later = None if ahead is None else look_ahead(targets, ahead)
        targets, copies = targets.flatten(), None if copies is None else copies.flatten(0, 1)
        return head_loss(
            x, weight, bias, targets, columns, cap, self.kernels, candidates, self.chunk_loss, copies, later
        )

    def features(self, ids: Tensor, window: int = 0, caches: list[KVCache] | None = None, segments: int = 0) -> Tensor:
        """The hidden states for all but training: with no dropout, and never in FP8."""
        with self.evaluating():
            return self.hidden_states(ids, window, caches, segments, replace(self.kernels, linear=F.linear))

    def score(self, ids: Tensor, targets: Tensor, window: int = 0, segments: int = 0) -> Tensor:
        """Their summed cross-entropy over the whole vocabulary, with no gradient."""
        x = self.features(ids, window, None, segments).detach()  # as in training, whose compiled graph then serves
        with torch.no_grad():
            return self.loss(x, targets, None, self.copies(x, ids, targets))

    def logits(self, ids: Tensor, window: int = 0, caches: list[KVCache] | None = None, last: int = 0) -> Tensor:
        """[rows, time, vocabulary], or only the `last` positions. For sampling and inspection, never for training."""
        x, config = self.features(ids, window, caches), self.config
        logits, cache = self.unembed(x[:, -last:]), caches[-1] if caches else None
        if self.pointer is None:
            return logits
        seen = ids, self.documents(ids), config.pointer_val_window
        return self.pointer.distribution(logits, config.cap, x, *seen, cache)

    def unembed(self, x: Tensor) -> Tensor:
        return softcap(self.head(x)[..., : self.vocab_size].float(), self.config.cap)[0]

    def table_rows(self, ids: Tensor, hashes: list[Tensor] | None = None) -> dict[str, Tensor]:
        """Where each table is read for `ids` [rows, time], by parameter name. The ids may be on any device."""
        index = {} if self.token is None else {"token": ids}
        if self.position is not None:
            index["position"] = torch.arange(ids.size(1), device=ids.device)[None]
        index |= {f"values.{i}": ids for i in range(len(self.values))}
        index |= {f"ngrams.{i}": rows for i, rows in enumerate(self.ngrams.rows(ids, hashes))}
        others = self.sparse - index.keys()  # any of whose rows may be read
        return index | {name: torch.arange(len(self.get_parameter(name)), device=ids.device) for name in others}

    def segments(self, tokens: np.ndarray | Tensor) -> int:
        """Room for the documents of `tokens` [rows, time]: a power of two, or 0 unless attention is by `varlen_attn`.

        Count this on the host and pass it to `forward` or `score`, which would otherwise wait for the device.
        """
        separator = self.end_of_text if self.config.document_mask else None
        return self.kernels.attention.capacity(tokens, self.config.attention_span, separator)

    def mask(self, documents: Tensor, window: int, start: int, segments: int) -> Mask:
        if not (self.config.document_mask or window or segments or 0 < start < documents.size(1) - 1):
            return None
        window = min(window or self.context, self.context)
        return self.kernels.attention.mask(documents, window, self.config.attention_span, segments, start)

    accelerate = engine.accelerate
    flops_per_token = engine.flops_per_token
    bytes_per_token = engine.bytes_per_token
