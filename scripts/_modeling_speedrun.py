"""A gpt-speedrun model for `transformers`. The network is the package model/ beside the weights, as it was written.

`export --format hf` copies this file as modeling_speedrun.py.
"""

import importlib.util
import shutil
import sys
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class SpeedrunConfig(PreTrainedConfig):
    model_type = "speedrun"


def import_package(config: PreTrainedConfig) -> Path:
    """Import model/ from where the config came from, under the name that the config gives it. Returns its folder."""
    if config.package not in sys.modules:
        home = str(config.name_or_path)
        if not Path(home).is_dir():  # from the Hub, `transformers` keeps this file in a folder named for its commit
            home = snapshot_download(home, revision=Path(__file__).parent.name, allow_patterns="model/*")
        spec: Any = importlib.util.spec_from_file_location(config.package, Path(home, "model/__init__.py").absolute())
        spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
        sys.modules[config.package] = package
    return Path(sys.modules[config.package].__path__[0])


def filled(default: Any, values: Any) -> Any:
    if not is_dataclass(default) or isinstance(default, type):
        return values
    return replace(default, **{key: filled(getattr(default, key), value) for key, value in values.items()})


class SpeedrunForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = SpeedrunConfig
    base_model_prefix = "gpt"

    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__(config)
        import_package(config)
        module, _, name = config.network.rpartition(".")
        network = getattr(importlib.import_module(f"{config.package}.{module}"), name)
        default = importlib.import_module(f"{config.package}.config").ModelConfig()
        settings = filled(default, config.speedrun["model"])
        asked = torch.get_default_dtype()  # `dtype=bfloat16` is for the activations alone, as in training
        dtype = asked if asked == torch.bfloat16 else torch.float32
        torch.set_default_dtype(torch.float32)
        try:
            with torch.device("cpu"):  # and not meta, where a module cannot compute what it needs
                self.gpt = network(settings, config.vocab_size, config.max_position_embeddings, dtype)
        finally:
            torch.set_default_dtype(asked)
        self.gpt.end_of_text = config.eos_token_id
        for part in self.gpt.modules():  # `from_pretrained` leaves a buffer empty unless it is among the weights
            part._non_persistent_buffers_set.clear()
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """Each module has given itself its first values."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        """Padding may be on either side. Nothing is cached between calls."""
        (rows, time), context = input_ids.shape, self.gpt.context
        if time > context:
            raise ValueError(f"the input has {time} tokens, and the model's context is {context}")
        window = self.config.speedrun["train"]["windows"][-1]
        if attention_mask is None or attention_mask.all():
            logits = self.gpt.logits(input_ids, window, last=logits_to_keep)
        else:  # the network has no such mask, so each row's padding moves to its end, where no token sees it
            order = (attention_mask == 0).argsort(dim=1, stable=True)
            logits = self.gpt.logits(input_ids.gather(1, order), window)
            logits = logits[torch.arange(rows, device=order.device)[:, None], order.argsort(dim=1)[:, -logits_to_keep:]]
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        """Each step reads as much of the text as the context holds."""
        recent = slice(None), slice(-self.gpt.context, None)
        mask = None if attention_mask is None else attention_mask[recent]
        return {"input_ids": input_ids[recent], "attention_mask": mask, "logits_to_keep": 1}

    def save_pretrained(self, save_directory: Any, *arguments: Any, **options: Any) -> None:
        source, target = import_package(self.config), Path(save_directory, "model")
        if target.resolve() != source.resolve():
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        super().save_pretrained(save_directory, *arguments, **options)
