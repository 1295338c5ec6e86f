"""The settings under `model.record`. Layers count from 0, and one that the model does not have is passed over."""

from dataclasses import dataclass, field

# The settings under `model` that this architecture reads too.
SHARED = (
    *("architecture", "record", "layers", "width", "head_dim", "mlp_ratio", "attention_scale", "key_offset"),
    *("document_mask", "shortcut", "ngrams", "ngram_rows", "pointer", "pointer_window", "pointer_val_window"),
    *("ngram_signs", "ngram_sharded", "ngram_bf16"),
    *("softcap", "softcap_shape", "score_padding", "kernels", "fp8_head", "fp8", "attention"),
)


@dataclass
class RecordConfig:
    # Layers without attention.
    no_attention: list[int] = field(default_factory=list)
    # Layers whose window is twice train.windows, plus long_extra. model.key_offset applies to these alone.
    long: list[int] = field(default_factory=list)
    # Tokens added to the long window.
    long_extra: int = 128
    # The long window outside training, once train.windows has reached the last of yarn; 0 leaves it as it is.
    long_val_window: int = 0
    # YaRN: as train.windows reaches each of these after the first, slow the slow rotations and sharpen attention.
    yarn: list[int] = field(default_factory=list)
    # Layers whose heads attend in pairs, to each other's keys as well as their own.
    paired: list[int] = field(default_factory=list)
    # Layers whose queries and keys have only the half of each head that rotates.
    narrow_keys: list[int] = field(default_factory=list)
    # Their model.attention_scale.
    narrow_scale: float = 0.13
    # Layers whose values have half of each head's channels.
    narrow_values: list[int] = field(default_factory=list)
    # Layers that add a table of per-token vectors to their values, through a gate.
    values: list[int] = field(default_factory=list)
    # Layers that learn to remove each token's own value from its attention's output.
    exclusive: list[int] = field(default_factory=list)
    # Gate the output of each head.
    head_gates: bool = True
    # Hold the queries' and keys' weights as a matrix for each two heads, which Muon then treats apart.
    split_heads: bool = True
    # Learn a scale for the stream and one for what is added to it, at each attention and MLP.
    scales: bool = True
    # Add a gated part of the previous token's embedding to each token's.
    smear: bool = True
    # [from, to]: the second layer adds the first one's gated output, in place of attention and shortcuts; [] is off.
    skip: list[int] = field(default_factory=list)
    # The layer whose output is partly taken away again before the head; null is off.
    backout: int | None = None
    # The layer whose output all later layers attend from; null is off.
    shared_input: int | None = None
    # Weigh each shortcut by a small network of the stream, for each token.
    shortcut_gates: bool = False
    # Mix earlier outputs into the last layer and the head's input, with weights from such networks.
    dense: bool = False
    # Find a bigram's row as the records do, by an exclusive or of two products.
    xor_bigrams: bool = False
    # Fraction of the run for which the token table and the head share their gradients, and so stay equal.
    tied_until: float = 0.0

    def long_window(self, window: int) -> int:
        return 2 * window + self.long_extra

    def fault(self, layers: int, heads: int) -> str | None:
        """Why a model with so many layers and heads cannot have these settings."""
        for key, value in vars(self).items():
            if min(value if isinstance(value, list) else [value or 0], default=0) < 0:
                return f"model.record.{key} is {value}; nothing in it may be below 0"
        if self.tied_until > 1:
            return f"model.record.tied_until is {self.tied_until}; it must be a fraction from 0 to 1, such as 0.65"
        if self.skip and (len(self.skip) != 2 or self.skip[0] >= self.skip[1]):
            return f"model.record.skip is {self.skip}; it needs an earlier and a later layer, such as [3,6], or []"
        if self.yarn != sorted(set(self.yarn) - {0}):
            return f"model.record.yarn is {self.yarn}; it needs growing windows, such as [128,384], or []"
        if heads % 2 and (self.split_heads or min(self.paired, default=layers) < layers):
            return (
                f"model.record.paired and split_heads need an even number of heads, not {heads}; change model.head_dim"
            )
        if {*self.no_attention, *self.skip[1:]} >= set(range(layers)):
            return "model.record.no_attention leaves no layer with attention; [] would work"
        return None
