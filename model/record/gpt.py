"""The records' model. Its loss, scoring, sampling and fast paths are the plain GPT's."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention import KVCache
from ..base import Model
from ..config import ModelConfig
from ..gpt import GPT, VOCAB_MULTIPLE, Embedded
from ..kernels.choice import Kernels
from ..layers import Linear, normal
from ..loss import chunk_loss
from ..ngrams import NgramTables
from ..pointer import Pointer
from .layers import NGRAM_WEIGHT, Block, Inputs, Kind, View
from .parts import Mix, Smear, norm, xor_bigrams
from .positions import Yarn

DENSE_GROUPS = 12
Views = dict[Kind, View]


class RecordGPT(GPT):
    ROLES = {"token": "embedding", "values": "embedding", "ngrams": "ngram", "head": "head"}  # noqa: RUF012
    token: nn.Parameter

    def __init__(self, config: ModelConfig, vocab_size: int, context: int, dtype: torch.dtype = torch.float32) -> None:
        Model.__init__(self, config, vocab_size, context, dtype)
        self.config, self.vocab_size, self.context, self.dtype = config, vocab_size, context, dtype
        self.end_of_text = vocab_size - 1
        record, width, last = config.record, config.width, config.layers - 1
        rows = vocab_size + -vocab_size % VOCAB_MULTIPLE

        # The outputs that are read again, by layer. The first layer's input is -1.
        backout = [layer for layer in [record.backout] if layer is not None and layer < last]
        self.for_last = [-1, *backout] * record.dense
        others = [-1, last - 1, *(layer for layer in record.skip[:1] if layer < last)] * record.dense
        self.for_head = list(dict.fromkeys(backout + others))
        self.blocks = nn.ModuleList(Block(config, i, len(self.for_last) * (i == last)) for i in range(config.layers))
        self.attentions = {i: block.attention for i, block in enumerate(self.layers()) if block.attention}
        self.value_layers = [i for i, attention in self.attentions.items() if attention.value_gate]

        self.head = Linear(rows, width, bias=False, std=0.005)
        self.token, self.position = nn.Parameter(self.head.weight.detach().clone()), None
        self.values = nn.ParameterList(normal(rows, width, std=0.01) for _ in self.value_layers)
        self.ngrams = NgramTables(config, width)
        self.smear = Smear() if record.smear else nn.Identity()
        self.shortcuts = Mix([NGRAM_WEIGHT], width, record.shortcut_gates) if config.ngrams > 1 else None
        # Record 40 takes half of one layer's output away. Dense connections add the others, and the value tables.
        first = [-0.5 * (layer in backout) for layer in self.for_head] + [0.0] * len(self.values) * record.dense
        self.dense = Mix(first, width, math.gcd(DENSE_GROUPS, width) * record.dense) if first else None
        self.pointer = Pointer(width, config.pointer) if config.pointer else None
        # Narrow layers follow the short window, and all others the long one.
        spans = [record.long_window(window) for window in record.yarn], record.yarn
        self.yarns = nn.ModuleList(Yarn(record.yarn, each, config.head_size) for each in spans)
        self.kernels, self.chunk_loss = Kernels(), chunk_loss

    def layers(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def hidden_states(
        self, ids: Tensor, window: int, caches: list[KVCache] | None, segments: int, kernels: Kernels
    ) -> Tensor:
        start = max(map(len, caches)) if caches else 0
        views, looked = self.views(ids, window, start, segments or self.segments(ids)), self.look_up(ids, start)
        bf16 = self.dtype == torch.bfloat16
        with torch.autocast("cuda" if ids.is_cuda else "cpu", torch.bfloat16, enabled=bf16, cache_enabled=False):
            return self.trunk(looked, start, views, caches, kernels)

    def views(self, ids: Tensor, window: int, start: int, segments: int) -> Views:
        """A query sees `window` keys before its own. In a paired layer each token has two, so it sees half as far."""
        record, documents, views = self.config.record, self.documents(ids), Views()
        short = window or 2 * self.context
        far = record.long_window(short)
        if record.long_val_window and window and window >= max(record.yarn, default=0) and not self.training:
            far = record.long_val_window
        longest = self.longest_document * self.config.document_mask
        if segments and not self.training:  # validation's documents are not cut, and it may wait for the device
            longest = int(documents.unique_consecutive(return_counts=True)[1].max())
        for kind in dict.fromkeys(attention.kind for attention in self.attentions.values()):
            each = 1 + kind.paired
            seen = documents.repeat_interleave(each, 1), (far if kind.long else short) + 1
            mask = self.kernels.attention.mask(*seen, 0, segments, each * start, each * longest)
            angles, sharpness = self.yarns[kind.narrow](window, start, ids.size(1), kind.paired)
            views[kind] = View(angles, sharpness, mask)
        return views

    def look_up(self, ids: Tensor, start: int) -> Embedded:
        """This stays outside the compiled graph, whose gradients would be as large as the tables."""
        index, sparse = self.table_rows(ids), self.sparse
        tokens = F.embedding(ids, self.token, sparse="token" in sparse)  # all, as the smear needs the one before
        ngrams = self.ngrams.find([index[f"ngrams.{i}"] for i in range(len(self.ngrams))], ids, start)
        values = [F.embedding(ids[:, start:], t, sparse=f"values.{i}" in sparse) for i, t in enumerate(self.values)]
        return Embedded([tokens], ngrams, values, [])

    def trunk(  # type: ignore[override]
        self, looked: Embedded, start: int, views: Views, caches: list[KVCache] | None, kernels: Kernels
    ) -> Tensor:
        record, (x, x0, ngrams, values) = self.config.record, self.stem(looked, start)
        outputs, tables = {-1: x}, dict(zip(self.value_layers, values, strict=True))
        for i, block in enumerate(self.layers()):
            earlier = record.skip[:1] if block.skip else self.for_last if block.dense else []
            shared = record.shared_input is not None and record.shared_input < i - 1  # record 77
            inputs = Inputs(
                x0,
                shortcuts=[x0] * self.config.shortcut + ngrams * (i > 0),
                earlier=[outputs[layer] for layer in earlier],
                source=outputs[cast(int, record.shared_input)] if shared else None,
                values=tables.get(i),
            )
            view = views[block.attention.kind] if block.attention else None
            x = outputs[i] = block(x, inputs, view, caches[i] if caches else None, kernels)
        return self.finish(x, [outputs[layer] for layer in self.for_head] + values * record.dense)

    def stem(  # type: ignore[override]
        self, looked: Embedded, start: int
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        x0 = norm(self.smear(looked.inputs[0])[:, start:]).to(self.dtype)
        values = [rows.to(self.dtype) for rows in looked.values]
        if not self.shortcuts:
            return x0, x0, [], values
        ngrams = [self.ngrams.combine(looked.ngrams, self.dtype)]
        return x0 + self.shortcuts(x0, ngrams), x0, ngrams, values

    def finish(self, x: Tensor, sources: list[Tensor]) -> Tensor:  # type: ignore[override]
        return norm(x + self.dense(x, sources) if self.dense else x)

    def table_rows(self, ids: Tensor, hashes: list[Tensor] | None = None) -> dict[str, Tensor]:
        index = super().table_rows(ids, hashes)
        if self.config.record.xor_bigrams and self.ngrams:
            index["ngrams.0"] = xor_bigrams(ids, self.config.ngram_rows)
        return index

    def finish_gradients(self, step: int, steps: int) -> None:
        """Records 51 and 53 tie the token table to the head at first.

        Two tables that start equal and get the same gradients stay equal, and so do their optimizers' states.
        """
        if step < round(self.config.record.tied_until * steps):
            token, head = cast(Tensor, self.token.grad), cast(Tensor, self.head.weight.grad)
            token.copy_(head.add_(token))

    @torch.no_grad()
    def score(self, ids: Tensor, targets: Tensor, window: int = 0, segments: int = 0) -> Tensor:
        """Its rows may be far longer than training's, so no activations are kept."""
        return super().score(ids, targets, window, segments)

    def bytes_per_token(self) -> int:
        return super().bytes_per_token() + 8 * self.config.width * len(self.values)
