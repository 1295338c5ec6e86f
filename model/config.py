"""The model's settings: its size, and one switch for each architectural feature."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from .record.config import SHARED, RecordConfig

# The loss exponentiates capped logits without subtracting their maximum, which fp32 allows up to here.
MAX_SOFTCAP = 50


class ModelError(ValueError):
    """A model that cannot be built or loaded as asked."""


class Sigmoid(NamedTuple):
    """The softcap height·σ((z + shift)/width), of record 54 of modded-nanogpt."""

    height: float
    shift: float = 5.0
    width: float = 7.5


Cap = float | Sigmoid  # a number c is c·z/√(z² + c²), and 0 is no softcap


def changed(config: object) -> list[str]:
    """The settings that differ from their defaults."""
    return [key for key, default in vars(type(config)()).items() if getattr(config, key) != default]


@dataclass
class ModelConfig:
    # The plain GPT, or the model of modded-nanogpt's records, which has the switches under model.record.
    architecture: Literal["gpt", "record"] = "gpt"
    # Transformer blocks.
    layers: int = 2
    # Channels of the residual stream.
    width: int = 128
    # Channels of each attention head. A model narrower than this has one head.
    head_dim: int = 64
    # Channels of all heads together, as a multiple of the width, rounded down to whole heads.
    attention_ratio: float = 1.0
    # Heads of keys and values, each shared by a group of query heads; 0 gives each query head its own.
    kv_heads: int = 0
    # Hidden channels of the MLP, as a multiple of the width, rounded to the nearest channel.
    mlp_ratio: float = 2.0
    # Rotate half of each head's channels by position, or add a learned table of positions to the input.
    positions: Literal["rotary", "learned"] = "rotary"
    # Rotate all of a head's channels, as Llama does, with this base for the wavelengths (such as 10000); 0 is off.
    rope_theta: float = 0.0
    # Rows of the learned table of positions, where that should be more than train.seq_len.
    position_rows: int = 0
    # RMS-normalise each head's queries and keys.
    qk_norm: bool = True
    # Multiplies the attention scores. null is 1/√head_dim.
    attention_scale: float | None = None
    # Take the half of each key that rotary leaves alone from the token before, so that one layer can copy.
    key_offset: bool = False
    # Cut each row into stretches of this many tokens, and keep attention inside each; 0 is off.
    attention_span: int = 0
    # Keep attention, recall and the pointer inside each document.
    document_mask: bool = False
    # The MLP's nonlinearity: ReLU², GELU, GPT-2's approximation of GELU, or SwiGLU, which has a third matrix.
    activation: Literal["relu2", "gelu", "gelu_tanh", "swiglu"] = "relu2"
    # RMS norm with no parameters or with a learned gain, or layer norm with a gain or with a gain and a bias.
    norm: Literal["rms", "rms_gain", "layer", "layer_bias"] = "rms"
    # Added to the variance in those norms. null is 1e-6 for RMS norm and 1e-5 for layer norm.
    norm_eps: float | None = None
    # Give every linear layer a bias.
    bias: bool = False
    # false leaves the head out of those, as GPT-2 does.
    head_bias: bool = True
    # Start the head and each block's output projections at zero, with unit-size normalised embeddings.
    # false is GPT-2's initialisation: a deviation of 0.02 throughout, and embeddings used as they are.
    zero_init: bool = True
    # Start the weights and biases of Q, K, V and the MLP's input uniform on ±1/√width, as PyTorch does.
    uniform_init: bool = False
    # Start the MLP's input weights smaller with depth, by this fraction in the last block.
    mlp_taper: float = 0.0
    # Start each channel's gain this far from 1, one way before attention and the other way before the MLP.
    gain_split: float = 0.0
    # Use the head's matrix as the token embedding too.
    tie_head: bool = False
    # Mix the input embedding into the stream before each block, with learned weights.
    shortcut: bool = True
    # Add each output of the first half of the blocks to the input of its mirror image, with a learned weight.
    skips: bool = False
    # Tables of per-token vectors added to attention's values. Layer i reads table i modulo this; 0 is off.
    value_embeddings: int = 1
    # The longest n-gram with a hashed table: 2 is bigrams, 3 adds trigrams, and 0 or 1 is off.
    ngrams: int = 3
    # Rows of each n-gram table.
    ngram_rows: int = 131072
    # Multiply each n-gram's row by one of this many fixed ±1 vectors, picked by another hash, such as 8192; 0 is off.
    ngram_signs: int = 0
    # Let each rank hold and save only its own rows of the n-gram tables. They must train with row_adam.
    ngram_sharded: bool = False
    # Store sharded tables in bf16, which halves them and rounds each update.
    ngram_bf16: bool = False
    # For each n up to this, show the model what followed the last n tokens earlier in the row; 0 is off.
    recall: int = 0
    # Show the model the sum of the row's tokens so far.
    topic: bool = False
    # Channels of a learned head that copies the next token from earlier in the document, such as 128; 0 is off.
    pointer: int = 0
    # How many tokens back it looks in training. Its time and memory grow with this.
    pointer_window: int = 2048
    # The same in validation, `eval` and `sample`.
    pointer_val_window: int = 8192
    # Hold the head's first input at a constant, and start that column as a bias of log token frequencies.
    unigram_bias: bool = False
    # Logits z become c·z/√(z² + c²) for this c; 0 is off.
    softcap: float = 15.0
    # With sigmoid, they become c·σ((z + 5)/7.5) instead.
    softcap_shape: Literal["root", "sigmoid"] = "root"
    # Let the head's padding rows, up to a multiple of 64, compete in the full softmax, as modded-nanogpt does.
    score_padding: bool = False
    # Triton kernels, their PyTorch twins, or (auto) each kernel that a GPU runs correctly and faster.
    kernels: Literal["auto", "triton", "torch"] = "auto"
    # Compute the training logits in FP8 on a card that has it. Gradients and validation keep the usual precision.
    fp8_head: bool = False
    # Compute the blocks' products in FP8, forward and backward, on a card that has it. Validation stays in bf16.
    fp8: bool = False
    # Attention's back end. auto takes the fastest on a GPU. Windows and document masks need one from dense on.
    attention: Literal[
        "auto", "sdpa", "cudnn", "flash", "flash3", "flash4", "dense", "flex", "varlen", "varlen3", "varlen4"
    ] = "auto"
    record: RecordConfig = field(default_factory=RecordConfig)

    def plain(self) -> "ModelConfig":
        """The same model with no fast path."""
        return replace(self, kernels="torch", fp8_head=False, fp8=False, attention="sdpa")

    @property
    def cap(self) -> Cap:
        return Sigmoid(self.softcap) if self.softcap and self.softcap_shape == "sigmoid" else self.softcap

    @property
    def head_size(self) -> int:
        return min(self.width, self.head_dim)

    @property
    def heads(self) -> int:
        return max(1, int(self.attention_ratio * self.width) // self.head_size)

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size

    @property
    def grouped(self) -> bool:
        return 0 < self.kv_heads < self.heads

    @property
    def kv_width(self) -> int:
        return (self.kv_heads or self.heads) * self.head_size

    @property
    def mlp_width(self) -> int:
        return max(1, round(self.mlp_ratio * self.width))

    @property
    def epsilon(self) -> float:
        return self.norm_eps or (1e-5 if self.norm.startswith("layer") else 1e-6)

    def least_parameters(self, vocab_size: int, ranks: int = 1) -> int:
        """A lower bound on what a rank holds, with one in bf16 as a half. It takes no time or memory to find."""
        tables = vocab_size * (self.width + self.value_embeddings * self.kv_width)
        rows = self.ngram_rows // (ranks * (1 + self.ngram_bf16)) if self.ngram_sharded else self.ngram_rows
        tables += (self.ngrams - 1) * rows * self.width + (self.ngrams > 1) * self.ngram_signs * self.width // 4
        tables += self.position_rows * self.width if self.positions == "learned" else 0
        return tables + self.layers * self.width * 2 * (self.attention_width + self.kv_width + self.mlp_width)

    def _check_architecture(self) -> None:
        """A switch that the architecture does not have must not pass for an experiment."""
        if self.architecture == "gpt":
            if foreign := changed(self.record):
                raise ModelError(f"model.record.{foreign[0]} needs model.architecture=record")
        elif foreign := [key for key in changed(self) if key not in SHARED]:
            raise ModelError(
                f"model.architecture=record has no model.{foreign[0]}; see model.record, or start from fineweb_simple"
            )
        elif fault := self.record.fault(self.layers, self.heads):
            raise ModelError(fault)

    def check(self) -> None:
        optional = ["value_embeddings", "ngrams", "ngram_signs", "recall", "attention_span", "pointer"]
        optional += ["kv_heads", "position_rows", "rope_theta"]
        for key in ("layers", "width", "head_dim", "ngram_rows", "pointer_window", "pointer_val_window", *optional):
            value, least = getattr(self, key), 0 if key in optional else 1
            if value < least:
                raise ModelError(
                    f"model.{key} is {value}; it must be at least {least}, such as {getattr(type(self), key)}"
                )
        examples = {"attention_ratio": 1, "mlp_ratio": 2, "attention_scale": 0.12, "norm_eps": 1e-5}
        for key, example in examples.items():
            if (number := getattr(self, key)) is not None and not number > 0:
                raise ModelError(f"model.{key} is {number}; it must be positive, such as {example}")
        if self.ngram_bf16 and not self.ngram_sharded:
            raise ModelError("model.ngram_bf16 is for sharded tables; model.ngram_sharded=true would work")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ModelError(f"model.kv_heads={self.kv_heads} does not divide the {self.heads} heads; 1 would work")
        if self.rope_theta and self.key_offset:
            raise ModelError("model.key_offset needs channels that do not turn; model.rope_theta=0 would work")
        key, size = ("width", self.width) if self.width < self.head_dim else ("head_dim", self.head_dim)
        if self.positions == "rotary" and size % 4:
            raise ModelError(
                f"rotary needs a head size that is a multiple of 4; model.{key}={size + -size % 4} would work"
            )
        if self.value_embeddings > self.layers:
            raise ModelError(
                f"model.value_embeddings={self.value_embeddings} is more tables than layers; {self.layers} would work"
            )
        for key in ("mlp_taper", "gain_split"):
            if not 0 <= getattr(self, key) <= 1:
                raise ModelError(f"model.{key} is {getattr(self, key)}; it must be from 0 (off) to 1, such as 0.2")
        if self.gain_split and self.norm == "rms":
            raise ModelError("model.gain_split needs norms that have gains; model.norm=rms_gain would work")
        self._check_architecture()
        if not 0 <= self.softcap <= MAX_SOFTCAP:
            raise ModelError(f"model.softcap is {self.softcap}; it must be from 0 (off) to {MAX_SOFTCAP}, such as 15")
