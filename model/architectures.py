"""The model that a config names."""

import torch

from .config import ModelConfig
from .gpt import GPT
from .record.gpt import RecordGPT

ARCHITECTURES = {"gpt": GPT, "record": RecordGPT}


def build_model(config: ModelConfig, vocab_size: int, context: int, dtype: torch.dtype = torch.float32) -> GPT:
    return ARCHITECTURES[config.architecture](config, vocab_size, context, dtype)
