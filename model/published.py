"""GPT-2 and Llama as `transformers` stores them: their config.json and their weights, to ours and back."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .config import ModelConfig, ModelError

if TYPE_CHECKING:  # a config is read without waiting for torch
    from torch import Tensor

# Neither has any of what the speedrun added.
PLAIN: dict[str, Any] = {
    **dict.fromkeys(["qk_norm", "key_offset", "document_mask", "zero_init", "shortcut", "skips"], False),
    **dict.fromkeys(["topic", "unigram_bias"], False),
    **dict.fromkeys(["attention_span", "value_embeddings", "ngrams", "recall", "pointer", "softcap"], 0),
    "attention_scale": None,
}
GELUS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}
TRUNKS = {"gpt2": "transformer.", "llama": "model."}
# Each of our modules, and those of theirs that it stacks. * is a block's number, and their names follow the trunk's.
MODULES = {
    "gpt2": {
        "token": ["wte"],
        "position": ["wpe"],
        "blocks.*.attention_norm": ["h.*.ln_1"],
        "blocks.*.attention.qkv": ["h.*.attn.c_attn"],
        "blocks.*.attention.out": ["h.*.attn.c_proj"],
        "blocks.*.mlp_norm": ["h.*.ln_2"],
        "blocks.*.mlp.up": ["h.*.mlp.c_fc"],
        "blocks.*.mlp.down": ["h.*.mlp.c_proj"],
        "norm": ["ln_f"],
    },
    "llama": {
        "token": ["embed_tokens"],
        "blocks.*.attention_norm": ["layers.*.input_layernorm"],
        "blocks.*.attention.qkv": [f"layers.*.self_attn.{part}_proj" for part in "qkv"],
        "blocks.*.attention.q": ["layers.*.self_attn.q_proj"],
        "blocks.*.attention.kv": [f"layers.*.self_attn.{part}_proj" for part in "kv"],
        "blocks.*.attention.out": ["layers.*.self_attn.o_proj"],
        "blocks.*.mlp_norm": ["layers.*.post_attention_layernorm"],
        "blocks.*.mlp.up": ["layers.*.mlp.gate_proj", "layers.*.mlp.up_proj"],
        "blocks.*.mlp.down": ["layers.*.mlp.down_proj"],
        "norm": ["norm"],
    },
}


def our_config(theirs: Mapping[str, Any]) -> tuple[ModelConfig, int]:
    """The model that a config.json describes, and its context."""

    def require(**supported: object) -> None:
        for key, value in supported.items():
            if theirs.get(key, value) != value:
                raise ModelError(f"its {key} is {theirs[key]}, and only {value} is supported")

    if (family := theirs.get("model_type")) == "gpt2":
        require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
        width, context = theirs["n_embd"], theirs["n_positions"]
        if (activation := theirs["activation_function"]) not in GELUS:
            require(activation_function="gelu_new")
        own = {
            "layers": theirs["n_layer"],
            "head_dim": width // theirs["n_head"],
            "mlp_ratio": (theirs.get("n_inner") or 4 * width) / width,
            "positions": "learned",
            "position_rows": context,
            "activation": GELUS[activation],
            "norm": "layer_bias",
            "norm_eps": theirs["layer_norm_epsilon"],
            "bias": True,
        }
    elif family == "llama":
        require(hidden_act="silu", rope_scaling=None, mlp_bias=theirs.get("attention_bias", False))
        if (rope := theirs.get("rope_parameters") or theirs).get("rope_type", "default") != "default":
            raise ModelError(f"its rope_type is {rope['rope_type']}, and only default is supported")
        width, heads, context = theirs["hidden_size"], theirs["num_attention_heads"], theirs["max_position_embeddings"]
        head_dim = theirs.get("head_dim") or width // heads
        own = {
            "layers": theirs["num_hidden_layers"],
            "head_dim": head_dim,
            "attention_ratio": 1.0 if heads * head_dim == width else (heads + 0.5) * head_dim / width,  # rounded down
            "kv_heads": theirs.get("num_key_value_heads") or 0,
            "mlp_ratio": theirs["intermediate_size"] / width,
            "rope_theta": rope.get("rope_theta", 10000),
            "activation": "swiglu",
            "norm": "rms_gain",
            "norm_eps": theirs["rms_norm_eps"],
            "bias": theirs.get("attention_bias", False),
        }
    else:
        raise ModelError(f"its model_type is {family}, and only {' and '.join(MODULES)} are supported")
    tied = theirs.get("tie_word_embeddings", family == "gpt2")
    return ModelConfig(**PLAIN, **own, width=width, tie_head=tied, head_bias=False), context


def their_config(config: ModelConfig, vocab_size: int, context: int) -> dict[str, Any] | None:
    """The config.json of the same model, if it is a GPT-2 or a Llama."""
    if any(getattr(config, key) != off for key, off in PLAIN.items()) or (config.bias and config.head_bias):
        return None
    shared = {"vocab_size": vocab_size, "tie_word_embeddings": config.tie_head}
    learned, layer_norm = config.positions == "learned", config.norm.startswith("layer")
    if learned and layer_norm and config.activation in GELUS.values() and config.kv_width == config.width:
        return shared | {
            "model_type": "gpt2",
            "n_layer": config.layers,
            "n_embd": config.width,
            "n_head": config.heads,
            "n_inner": config.mlp_width,
            "n_positions": max(context, config.position_rows),
            "activation_function": "gelu" if config.activation == "gelu" else "gelu_new",
            "layer_norm_epsilon": config.epsilon,
            **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        }
    if (
        config.rope_theta
        and config.activation == "swiglu"
        and not (learned or layer_norm or config.width % config.heads)
    ):
        return shared | {
            "model_type": "llama",
            "num_hidden_layers": config.layers,
            "hidden_size": config.width,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads or config.heads,
            "head_dim": config.head_size,
            "intermediate_size": config.mlp_width,
            "max_position_embeddings": context,
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
            "rms_norm_eps": config.epsilon,
            **dict.fromkeys(["attention_bias", "mlp_bias"], config.bias),
        }
    return None


def their_names(name: str, family: str, tied: bool) -> list[str]:
    """What they call the tensors that our parameter `name` stacks."""
    if name == "head.weight":
        return their_names("token", family, tied) if tied else ["lm_head.weight"]
    module, kind = name.rsplit(".", 1) if "." in name else (name, "weight")
    depth = "".join(re.findall(r"\d+", module))
    if (modules := MODULES[family].get(re.sub(r"\d+", "*", module))) is None:
        raise ModelError(f"{family} has nothing like this model's {name}")
    return [f"{TRUNKS[family]}{each.replace('*', depth)}.{kind.replace('gain', 'weight')}" for each in modules]


def is_transposed(name: str, family: str) -> bool:
    """GPT-2's blocks keep their matrices as [inputs, outputs]."""
    return family == "gpt2" and name.startswith("blocks.") and name.endswith(".weight")


def our_weights(theirs: Mapping[str, "Tensor"], family: str, model: Any) -> dict[str, "Tensor"]:
    """Their weights in fp32 and in the shapes of `model`. What needs no change is not copied."""
    import torch

    found = {name.removeprefix(TRUNKS[family]): tensor for name, tensor in theirs.items()}
    weights = {}
    for name, ours in model.state_dict().items():
        names = [each.removeprefix(TRUNKS[family]) for each in their_names(name, family, model.config.tie_head)]
        if missing := [each for each in names if each not in found]:
            raise ModelError(f"its weights have no {missing[0]}")
        parts = [(found[each].T if is_transposed(name, family) else found[each]).float() for each in names]
        if name in ("token", "head.weight") and len(parts[0]) >= model.vocab_size:  # we pad the vocabulary otherwise
            parts = [parts[0][: model.vocab_size], torch.zeros(len(ours) - model.vocab_size, parts[0].size(-1))]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        if whole.shape != (ours.flatten(0, 1) if ours.ndim > 2 else ours).shape:
            raise ModelError(f"its {names[0]} has the shape {list(found[names[0]].shape)}, which does not fit")
        weights[name] = whole.view(ours.shape)
    return weights


def their_weights(model: Any, family: str) -> dict[str, "Tensor"]:
    """The weights of `model` as they hold them. A gain or a bias that it does not have is left out."""
    weights: dict[str, Tensor] = {}
    for name, ours in model.state_dict().items():
        names, whole = their_names(name, family, model.config.tie_head), ours.flatten(0, 1) if ours.ndim > 2 else ours
        whole = whole[: model.vocab_size] if name in ("token", "head.weight") else whole
        weights |= zip(names, (whole.T if is_transposed(name, family) else whole).chunk(len(names)), strict=True)
    return weights
