"""The GPT. Weights are fp32; activations and matrix products use `dtype`."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import KVCache, Mask, attend, dense_mask
from .config import ModelConfig, ModelError
from .kernels.choice import Kernels, choose
from .kernels.cross_entropy import exponentiate, softcap
from .kernels.rotary import rms, rotary_angles, rotate
from .loss import head_loss
from .sampler import Candidates

VOCAB_MULTIPLE = 64  # tables and the head are padded to this, for aligned matrix products
HASH_MULTIPLIER, HASH_MODULUS = 1_000_003, 2**31 - 1


class Norm(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.centred = config.norm == "layer"
        self.gain = None if config.norm == "rms" else nn.Parameter(torch.empty(config.width))

    def forward(self, x: Tensor) -> Tensor:
        x = F.layer_norm(x, x.shape[-1:]) if self.centred else rms(x)
        return x if self.gain is None else x * self.gain.to(x.dtype)


class Linear(nn.Module):
    """A weight of shape [outputs, inputs], or [k, outputs, inputs] for k layers that read the same input."""

    def __init__(self, *shape: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(self.weight.numel() // shape[-1])) if bias else None

    def cast(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return self.weight.flatten(0, -2).to(dtype), None if self.bias is None else self.bias.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.cast(x.dtype))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.kernels, width = config, Kernels(), config.width
        self.attention_norm, self.mlp_norm = Norm(config), Norm(config)
        self.qkv, self.out = Linear(3, width, width, bias=config.bias), Linear(width, width, bias=config.bias)
        self.up = Linear(config.mlp_ratio * width, width, bias=config.bias)
        self.down = Linear(width, config.mlp_ratio * width, bias=config.bias)
        self.shortcut = nn.Parameter(torch.empty(2)) if config.shortcut else None
        self.ngram_mix = nn.Parameter(torch.empty(())) if config.ngrams > 1 else None
        self.value_mix = nn.Parameter(torch.empty(())) if config.value_embeddings else None

    def forward(
        self, x: Tensor, x0: Tensor, ngrams: Tensor, values: Tensor, angles: Tensor, mask: Mask, cache: KVCache | None
    ) -> Tensor:
        config = self.config
        if self.shortcut is not None:
            x = self.shortcut[0] * x + self.shortcut[1] * x0
        if self.ngram_mix is not None:
            x = x + self.ngram_mix * ngrams

        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, config.heads, -1)).unbind(2)
        if config.positions == "rotary":
            turn = self.kernels.norm_rotate if config.qk_norm else rotate
            q, k = turn(q, angles), turn(k, angles)
        elif config.qk_norm:
            q, k = rms(q), rms(k)
        if self.value_mix is not None:
            v = v + self.value_mix * values.view_as(v)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # [rows, heads, time, head_dim]
        if cache is not None:
            k, v = cache.extend(k, v)
        y = attend(q, k, v, mask, config.attention_scale or q.size(-1) ** -0.5)
        x = x + self.out(y.transpose(1, 2).flatten(2))

        if config.activation == "gelu":
            return x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return x + self.kernels.relu2_mlp(self.mlp_norm(x), *self.up.cast(x.dtype), *self.down.cast(x.dtype))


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

        def table(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(rows, config.width))

        self.token = None if config.tie_head else table(rows)
        self.position = table(context) if config.positions == "learned" else None
        self.values = nn.ParameterList(table(rows) for _ in range(config.value_embeddings))
        self.ngrams = nn.ParameterList(table(config.ngram_rows) for _ in range(config.ngrams - 1))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.ngram_mix = nn.Parameter(torch.empty(())) if config.ngrams > 1 else None
        self.skip_mix = nn.Parameter(torch.empty(config.layers // 2)) if config.skips and config.layers > 1 else None
        self.input_norm = Norm(config) if config.zero_init else nn.Identity()
        self.norm = Norm(config)
        self.head = Linear(rows, config.width, bias=config.bias)
        self.register_buffer("angles", rotary_angles(context, config.width // config.heads), persistent=False)
        self.kernels, self.notices = Kernels(), list[str]()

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

    def look_up(self, ids: Tensor, start: int) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The input, n-gram and value tables' rows for positions from `start` on.

        This stays outside the compiled graph, whose gradients would be as large as the tables.
        """

        def rows(table: Tensor, index: Tensor, role: str) -> Tensor:
            return F.embedding(index[:, start:], table, sparse=role in self.sparse)

        inputs = [rows(self.head.weight, ids, "head") if self.token is None else rows(self.token, ids, "embedding")]
        if self.position is not None:
            inputs.append(rows(self.position, torch.arange(ids.size(1), device=ids.device)[None], "embedding"))
        ngrams, code = [], ids
        for table in self.ngrams:  # an n-gram's code extends that of the (n-1)-gram which ends one token earlier
            code = (F.pad(code + 1, (1, -1)) * HASH_MULTIPLIER + ids) % HASH_MODULUS
            ngrams.append(rows(table, code % len(table), "ngram"))
        return inputs, ngrams, [rows(table, ids, "embedding") for table in self.values]

    def trunk(
        self,
        inputs: list[Tensor],
        ngram_rows: list[Tensor],
        value_rows: list[Tensor],
        angles: Tensor,
        mask: Mask,
        caches: list[KVCache] | None,
    ) -> Tensor:
        x = sum(inputs[1:], inputs[0])
        x = x0 = self.input_norm(x).to(self.dtype)
        ngrams = sum(ngram_rows[1:], ngram_rows[0]).to(self.dtype) if ngram_rows else x0
        values = [rows.to(self.dtype) for rows in value_rows] or [x0]
        outputs: list[Tensor] = []
        for i, block in enumerate(self.blocks):
            if self.skip_mix is not None and (mirror := len(self.blocks) - 1 - i) < len(self.skip_mix):
                x = x + self.skip_mix[mirror] * outputs[mirror]
            x = block(x, x0, ngrams, values[i % len(values)], angles, mask, caches[i] if caches else None)
            outputs.append(x)
        if self.ngram_mix is not None:
            x = x + self.ngram_mix * ngrams
        return self.norm(x)

    def mask(self, ids: Tensor, window: int, start: int) -> Mask:
        if not (self.config.document_mask or window or start):
            return None
        # End-of-text is the last id, and opens a document.
        opens = ids == self.vocab_size - 1 if self.config.document_mask else torch.zeros_like(ids)
        documents = opens.cumsum(1, dtype=torch.int32)
        # A tensor, so that one compiled graph serves every window.
        reach = torch.full((), min(window or self.context, self.context), dtype=torch.int32, device=ids.device)
        return dense_mask(documents, reach, start) if start else self.kernels.mask(documents, reach)

    def features(self, ids: Tensor, window: int = 0, caches: list[KVCache] | None = None) -> Tensor:
        """What the head reads, [rows, time, width], for the positions of `ids` that `caches` do not hold yet."""
        start = len(caches[0]) if caches else 0
        angles = self.angles[:, start : ids.size(1)]
        return self.trunk(*self.look_up(ids, start), angles, self.mask(ids, window, start), caches)

    def loss(self, x: Tensor, targets: Tensor, candidates: Candidates | None) -> Tensor:
        x, weight, bias, cap = x.flatten(0, 1), self.head.weight, self.head.bias, self.config.softcap
        return head_loss(x, weight, bias, targets.flatten(), self.vocab_size, cap, self.kernels, candidates)

    def forward(self, ids: Tensor, targets: Tensor, window: int = 0, candidates: Candidates | None = None) -> Tensor:
        """The cross-entropy of `targets` given `ids`, both [rows, time], summed. A target of -1 is not scored."""
        return self.loss(self.features(ids, window), targets, candidates)

    def score(self, ids: Tensor, targets: Tensor, window: int = 0) -> Tensor:
        """The same over the whole vocabulary, with no gradient."""
        x = self.features(ids, window).detach()  # as in training, so that its compiled graph serves here too
        with torch.no_grad():
            return self.loss(x, targets, None)

    def logits(self, ids: Tensor, window: int = 0, caches: list[KVCache] | None = None) -> Tensor:
        """[rows, time, vocabulary], for sampling and inspection. Training never forms these."""
        z = self.head(self.features(ids, window, caches))[..., : self.vocab_size]
        return softcap(z.float(), self.config.softcap)[0]

    def accelerate(self, compile: bool, windows: bool = False) -> None:
        """Take up the kernels that pass a trial on this device, and compile. `notices` says how the trials went."""
        flex = compile and (windows or self.config.document_mask)  # uncompiled, it would store every score
        self.kernels, self.notices = choose(self.config, self.head.weight, self.dtype, flex)
        if compile:
            self.trunk = torch.compile(self.trunk, dynamic=False)  # type: ignore[method-assign]
            if self.kernels.exponentiate is exponentiate:
                self.kernels = replace(self.kernels, exponentiate=torch.compile(exponentiate, dynamic=False))
        for block in self.modules():
            if isinstance(block, Block):
                block.kernels = self.kernels

    def flops_per_token(self, window: int = 0, candidates: int = 0) -> float:
        """The matrix products of a forward and a backward pass. Attention counts only the keys that a query sees,
        and not at all under a document mask, where that depends on the text."""
        config, reach = self.config, min(window or self.context, self.context)
        keys = 0 if config.document_mask else reach * (1 - (reach - 1) / (2 * self.context))
        block = (4 + 2 * config.mlp_ratio) * config.width + 2 * keys
        return 6 * config.width * (config.layers * block + (candidates or self.vocab_size))

    def bytes_per_token(self) -> int:
        """A generous estimate of the activations that one token keeps for the backward pass."""
        config = self.config
        tables = 2 + config.ngrams + config.value_embeddings
        return config.width * (config.layers * (14 + 3 * config.mlp_ratio) * self.dtype.itemsize + 8 * tables + 32)

    def is_finite(self) -> bool:
        return all(p.detach().sum().isfinite() for p in self.parameters())

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            raise ModelError(f"the weights do not fit the config: {str(error).splitlines()[1].strip()}") from None
