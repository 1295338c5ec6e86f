"""Any optimizer's state as named tensors, which is what a checkpoint holds, and back. Nothing is pickled."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .limits import OptimError

LAYOUT = "layout"  # the entry whose bytes are JSON: the numbers and containers, and where each tensor goes in them
SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def counters(optimizer: object) -> dict[str, Any]:
    """A copy of what some optimizers count in attributes of their own: numbers, and dicts of them."""

    def plain(value: object) -> bool:
        return type(value) in (int, float, bool)

    found = getattr(optimizer, "__dict__", {}).items()
    dicts = {k: dict(v) for k, v in found if type(v) is dict and k[0] != "_" and all(map(plain, v.values()))}
    return {key: value for key, value in found if plain(value)} | dicts


def pack(tree: Mapping[str, Any]) -> dict[str, Tensor]:
    """Copies of the tensors, each named by its path in `tree`, and the layout."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, path: str) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor):
            tensors[path] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": [path, value.dim_order()]}  # a product's rounding depends on the order in memory
        if isinstance(value, Mapping):
            return {"dict": [[encode(k, ""), encode(v, f"{path}.{k}".lstrip("."))] for k, v in value.items()]}
        for name, kind in SEQUENCES.items():
            if isinstance(value, kind):
                return {name: [encode(item, f"{path}.{index}") for index, item in enumerate(value)]}
        raise OptimError(f"{path} is a {type(value).__name__}, which a checkpoint cannot hold")

    layout = bytearray(json.dumps(encode(tree, "")), "utf-8")
    return tensors | {LAYOUT: torch.frombuffer(layout, dtype=torch.uint8)}


def unpack(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Any]:
    def decode(node: Any) -> Any:
        match node:
            case {"tensor": [path, order]}:
                saved = tensors[path]
                place = "cpu" if path.endswith(".step") else device  # where PyTorch's optimizers count their steps
                return torch.empty_permuted(saved.shape, order, dtype=saved.dtype, device=place).copy_(saved)
            case {"dict": pairs}:
                return {decode(key): decode(value) for key, value in pairs}
            case dict():
                ((name, items),) = node.items()
                return SEQUENCES[name](map(decode, items))
        return node

    return decode(json.loads(tensors[LAYOUT].numpy().tobytes()))
