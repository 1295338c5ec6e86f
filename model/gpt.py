"""The GPT. Weights are fp32; activations and matrix products use `dtype`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import KVCache, Mask
from .config import ModelConfig, ModelError
from .hints import Hint, Hints, gather, successors, topics
from .kernels.cases import Cases
from .kernels.choice import Choose, Kernels, choose_kernels, untried
from .kernels.cross_entropy import softcap
from .kernels.rotary import rms, rotary_angles
from .layers import Block, Linear, Norm
from .loss import chunk_loss, head_loss
from .sampler import Candidates

VOCAB_MULTIPLE = 64  # tables and the head are padded to this, for aligned matrix products
BIAS_INPUT = 2.0  # what the head's first column is multiplied by, under `unigram_bias`
HASH_MULTIPLIER, HASH_MODULUS = 1_000_003, 2**31 - 1


class Rows(NamedTuple):
    """What is looked up for each position: [rows, time, width] from each table."""

    inputs: list[Tensor]
    ngrams: list[Tensor]
    values: list[Tensor]
    hints: list[tuple[Tensor, Tensor]]  # vectors, and the one that each position reads


def ngram_codes(ids: Tensor, longest: int) -> list[Tensor]:
    """For each n up to `longest`, a hash of the n tokens that end at each position."""
    codes = [ids]
    for _ in range(longest - 1):  # an n-gram's code extends that of the (n-1)-gram which ends one token earlier
        codes.append((F.pad(codes[-1] + 1, (1, -1)) * HASH_MULTIPLIER + ids) % HASH_MODULUS)
    return codes


def unaliased(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In one layer the stream may be the very tensor that another argument is, which would compile a second graph."""
    return lambda x, *rest: function(x.view_as(x), *rest)


class GPT(nn.Module):
    """`sparse` names the roles whose tables get row-sparse gradients. Call `initialise` or load weights before use."""

    angles: Tensor

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        context: int,
        dtype: torch.dtype = torch.float32,
        sparse: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.config, self.vocab_size, self.context, self.dtype, self.sparse = config, vocab_size, context, dtype, sparse
        rows = vocab_size + -vocab_size % VOCAB_MULTIPLE

        def table(rows: int, width: int = config.width) -> nn.Parameter:
            return nn.Parameter(torch.empty(rows, width))

        self.token = None if config.tie_head else table(rows)
        self.position = table(context) if config.positions == "learned" else None
        self.values = nn.ParameterList(table(rows, config.attention_width) for _ in range(config.value_embeddings))
        self.ngrams = nn.ParameterList(table(config.ngram_rows) for _ in range(config.ngrams - 1))
        self.hints = Hints(Hint(config.width) for _ in range(config.recall + config.topic))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.ngram_mix = nn.Parameter(torch.empty(())) if config.ngrams > 1 else None
        self.skip_mix = nn.Parameter(torch.empty(config.layers // 2)) if config.skips and config.layers > 1 else None
        self.input_norm = Norm(config) if config.zero_init else nn.Identity()
        self.norm = Norm(config)
        self.head = Linear(rows, config.width, bias=config.bias)
        self.register_buffer("angles", rotary_angles(context, config.head_size), persistent=False)
        self.kernels, self.chunk_loss = Kernels(), chunk_loss

    def roles(self) -> dict[str, tuple[nn.Parameter, str]]:
        """Each parameter by name, with the role by which a router picks its optimizer."""
        tables = [self.token, self.position, *self.values]
        role = {p: "hidden" for p in self.blocks.parameters() if p.ndim > 1}
        role |= {p: "embedding" for p in tables if p is not None} | dict.fromkeys(self.ngrams, "ngram")
        role[self.head.weight] = "head"
        return {name: (p, role[p] if p.ndim > 1 else "vector") for name, p in self.named_parameters()}

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        zero_init, random = self.config.zero_init, torch.Generator(self.angles.device).manual_seed(seed)

        def normal(weight: Tensor | None, std: float) -> None:
            if weight is not None:
                weight.normal_(0, std, generator=random)

        for parameter in self.parameters():
            parameter.zero_()
        for module in self.modules():
            if isinstance(module, Norm) and module.gain is not None:
                module.gain.fill_(1)
            if isinstance(module, GPT | Block) and module.ngram_mix is not None:
                module.ngram_mix.fill_(0.1)
            if isinstance(module, Hint):
                module.mix.fill_(0.1)
            if isinstance(module, Block):
                for linear in (module.qkv, module.up):
                    normal(linear.weight, (0.33 / self.config.width) ** 0.5 if zero_init else 0.02)
                for linear in () if zero_init else (module.out, module.down):
                    normal(linear.weight, 0.02 / (2 * self.config.layers) ** 0.5)
                if module.shortcut is not None:
                    module.shortcut[0] = 1
                if module.value_mix is not None:
                    module.value_mix.fill_(0.5)
        if self.skip_mix is not None:
            self.skip_mix.fill_(1)
        for table in (self.token, self.position):
            normal(table, 1 if zero_init else 0.02)
        for table in self.values:
            normal(table, 0.1)
        if self.config.tie_head or not zero_init:
            normal(self.head.weight, 0.02)

    @torch.no_grad()
    def start_bias(self, counts: Tensor) -> None:
        """Start from token frequencies, which an optimizer that bounds each step takes long to reach."""
        logits = (counts + 0.25).log()
        self.head.weight[: self.vocab_size, 0] = (logits - logits.mean()) / BIAS_INPUT

    def table_rows(self, ids: Tensor, codes: list[Tensor] | None = None) -> dict[str, Tensor]:
        """Where each table is read for `ids` [rows, time], by parameter name. The ids may be on any device.

        A caller that already has their `ngram_codes` may pass them.
        """
        codes = codes or ngram_codes(ids, self.config.ngrams)
        index = {} if self.token is None else {"token": ids}
        if self.position is not None:
            index["position"] = torch.arange(ids.size(1), device=ids.device)[None]
        index |= {f"values.{i}": ids for i in range(len(self.values))}
        return index | {f"ngrams.{i}": codes[i + 1] % len(table) for i, table in enumerate(self.ngrams)}

    def look_up(self, ids: Tensor, documents: Tensor, start: int) -> Rows:
        """This stays outside the compiled graph, whose gradients would be as large as the tables."""
        codes = ngram_codes(ids, max(self.config.ngrams, self.config.recall))
        index = self.table_rows(ids, codes)

        def rows(prefix: str | tuple[str, ...], role: str) -> list[Tensor]:
            tables = [(self.get_parameter(name), at) for name, at in index.items() if name.startswith(prefix)]
            return [F.embedding(at[:, start:], table, sparse=role in self.sparse) for table, at in tables]

        tied = [self.head.weight] if self.token is None else []
        inputs = [F.embedding(ids[:, start:], head, sparse="head" in self.sparse) for head in tied]
        inputs += rows(("token", "position"), "embedding")
        ngrams, values = rows("ngrams", "ngram"), rows("values", "embedding")

        head, hints = self.head.weight.detach(), []  # hints read the head, but do not train it
        if self.config.recall:
            keys = torch.stack(codes[: self.config.recall]) + documents.long() * HASH_MODULUS
            hints += [(head, tokens[:, start:]) for tokens in successors(keys, ids)]
        if self.config.topic:
            sums, latest = topics(ids, head)
            hints.append((sums, latest[:, start:]))
        return Rows(inputs, ngrams, values, hints)

    def stem(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor, list[Tensor], list[Tensor]]:
        hinted = [rms(self.first_channel(gather(*source), 0)).to(self.dtype) for source in rows.hints]
        x0 = self.input_norm(sum(rows.inputs[1:], rows.inputs[0]))
        x, x0 = self.hints.show(x0, hinted).to(self.dtype), x0.to(self.dtype)
        ngrams = sum(rows.ngrams[1:], rows.ngrams[0]).to(self.dtype) if rows.ngrams else x0
        values = [table_rows.to(self.dtype) for table_rows in rows.values] or [x0]
        return x, x0, ngrams, values, hinted

    def trunk(self, rows: Rows, angles: Tensor, mask: Mask, caches: list[KVCache] | None, kernels: Kernels) -> Tensor:
        x, x0, ngrams, values, hinted = self.stem(rows)
        outputs: list[Tensor] = []
        for i, block in enumerate(self.blocks):
            if self.skip_mix is not None and (mirror := len(self.blocks) - 1 - i) < len(self.skip_mix):
                x = self.skip(x, self.skip_mix[mirror], outputs[mirror])
            x = block(x, x0, ngrams, values[i % len(values)], angles, mask, caches[i] if caches else None, kernels)
            outputs.append(x)
        return self.finish(x, ngrams, hinted)

    def skip(self, x: Tensor, weight: Tensor, earlier: Tensor) -> Tensor:
        return x + weight * earlier

    def finish(self, x: Tensor, ngrams: Tensor, hinted: list[Tensor]) -> Tensor:
        if self.ngram_mix is not None:
            x = x + self.ngram_mix * ngrams
        x = self.hints.vote(self.norm(x), hinted).to(self.dtype)
        return self.first_channel(x, BIAS_INPUT)

    def first_channel(self, x: Tensor, value: float) -> Tensor:
        """Under `unigram_bias`, this channel of the head's space is the bias and nothing else."""
        return x.masked_fill(torch.arange(x.size(-1), device=x.device) == 0, value) if self.config.unigram_bias else x

    def segments(self, tokens: np.ndarray | Tensor) -> int:
        """Room for the documents of `tokens` [rows, time]: a power of two, or 0 unless attention is by `varlen_attn`.

        Count this on the host and pass it to `forward` or `score`, which would otherwise wait for the device.
        """
        opener = self.vocab_size - 1 if self.config.document_mask else None
        return self.kernels.attention.capacity(tokens, self.config.attention_span, opener)

    def mask(self, documents: Tensor, window: int, start: int, segments: int) -> Mask:
        if not (self.config.document_mask or window or start or segments):
            return None
        reach = min(window or self.context, self.context)
        return self.kernels.attention.mask(documents, reach, self.config.attention_span, segments, start)

    def features(
        self, ids: Tensor, window: int = 0, caches: list[KVCache] | None = None, segments: int = 0, fp8: bool = False
    ) -> Tensor:
        """What the head reads, [rows, time, width], for the positions of `ids` that `caches` do not hold yet.

        `fp8` allows the blocks their FP8 products, if they have taken them up.
        """
        start = len(caches[0]) if caches else 0
        # End-of-text is the last id, and opens a document.
        opens = ids == self.vocab_size - 1 if self.config.document_mask else torch.zeros_like(ids)
        documents, angles = opens.cumsum(1, dtype=torch.int32), self.angles[:, start : ids.size(1)]
        mask = self.mask(documents, window, start, segments or self.segments(ids))
        kernels = self.kernels if fp8 else replace(self.kernels, linear=F.linear)
        return self.trunk(self.look_up(ids, documents, start), angles, mask, caches, kernels)

    def loss(self, x: Tensor, targets: Tensor, candidates: Candidates | None) -> Tensor:
        x, weight, bias, cap = x.flatten(0, 1), self.head.weight, self.head.bias, self.config.softcap
        return head_loss(
            x, weight, bias, targets.flatten(), self.vocab_size, cap, self.kernels, candidates, self.chunk_loss
        )

    def forward(
        self, ids: Tensor, targets: Tensor, window: int = 0, candidates: Candidates | None = None, segments: int = 0
    ) -> Tensor:
        """The cross-entropy of `targets` given `ids`, both [rows, time], summed. A target of -1 is not scored."""
        return self.loss(self.features(ids, window, None, segments, fp8=True), targets, candidates)

    def score(self, ids: Tensor, targets: Tensor, window: int = 0, segments: int = 0) -> Tensor:
        """The same over the whole vocabulary, with no gradient and never in FP8."""
        x = self.features(ids, window, None, segments).detach()  # as in training, whose compiled graph then serves
        with torch.no_grad():
            return self.loss(x, targets, None)

    def logits(self, ids: Tensor, window: int = 0, caches: list[KVCache] | None = None) -> Tensor:
        """[rows, time, vocabulary], for sampling and inspection. Training never forms these."""
        return self.unembed(self.features(ids, window, caches))

    def unembed(self, x: Tensor) -> Tensor:
        return softcap(self.head(x)[..., : self.vocab_size].float(), self.config.softcap)[0]

    def accelerate(
        self,
        compile: bool,
        windows: Sequence[int] = (0,),
        rows: int = 1,
        blocks: bool = False,
        choose: Choose = untried,
    ) -> None:
        """Take up the fast paths that `choose` picks for passes of so many `rows` under these `windows`, and compile.

        With `blocks`, one compiled block serves all the layers, which is ready sooner than the whole trunk.
        """
        head = self.head.weight
        cases = Cases(self.config, len(head), rows, self.context, windows, head.device, self.dtype, compile)
        self.kernels = choose_kernels(cases, choose)
        if not compile:
            return
        compiled = partial(torch.compile, dynamic=False)
        self.chunk_loss = compiled(chunk_loss)
        for name in ("stem", "finish") if blocks else ("trunk",):
            setattr(self, name, compiled(getattr(self, name)))
        if blocks:
            self.skip = unaliased(compiled(self.skip))  # type: ignore[method-assign]
            for block in self.blocks:
                block.forward = unaliased(compiled(block.forward))

    def flops_per_token(self, window: int = 0, candidates: int = 0) -> float:
        """The matrix products of a forward and a backward pass. Attention counts only the keys that a query sees,
        and not at all under a document mask, where that depends on the text."""
        config, span = self.config, min(self.config.attention_span or self.context, self.context)
        reach = min(window or span, span)
        keys = 0 if config.document_mask else reach * (1 - (reach - 1) / (2 * span))
        block = config.attention_width * (4 * config.width + 2 * keys) + 2 * config.mlp_ratio * config.width**2
        return 6 * (config.layers * block + config.width * (candidates or self.vocab_size))

    def bytes_per_token(self) -> int:
        """A generous estimate of the activations that one token keeps for the backward pass."""
        config = self.config
        tables = 2 + config.ngrams + config.value_embeddings + len(self.hints)
        return config.width * (config.layers * (14 + 3 * config.mlp_ratio) * self.dtype.itemsize + 8 * tables + 32)

    def is_finite(self) -> bool:
        return all(p.detach().sum().isfinite() for p in self.parameters())

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            raise ModelError(f"the weights do not fit the config: {str(error).splitlines()[1].strip()}") from None
