"""Where a trained model is, and its settings. This reads no weights, and runs none of the model's own code."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gpt_speedrun.data import Tokenizer
from gpt_speedrun.data.config import GPT2, HUB_PREFIX, TOKENIZER_FILE
from gpt_speedrun.data.tokenizer import GPT2_REPO, as_gpt2, hub_file
from gpt_speedrun.data.tokenizer_file import read_tokenizer
from gpt_speedrun.harness.config_files import flatten, read_config
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import user_path
from gpt_speedrun.harness.run_folder import CONFIG, WEIGHTS
from gpt_speedrun.model.config import ModelError
from gpt_speedrun.model.published import our_config

HF_CONFIG, MERGES, PROBE = "config.json", "merges.txt", "probe.safetensors"
OWN_CODE = "speedrun"  # the model_type of an export that brings its code, and the key of our settings in its config


@dataclass
class Origin:
    """A run, one of its checkpoints, an export, or a model in the format of `transformers`, here or on the Hub."""

    name: str  # the same from any working folder
    folder: Path | None = None  # None on the Hub
    checkpoint: Path | None = None

    @classmethod
    def find(cls, name: str | Path) -> "Origin":
        if str(name).startswith(HUB_PREFIX):
            return cls(str(name))
        if not name or not (path := user_path(name)).exists():
            raise UsageError(
                f"{name or 'an empty name'} does not exist; name a run folder, an export or {HUB_PREFIX}{GPT2_REPO}"
            )
        run = path.absolute().parent.parent
        if path.match("step_*.safetensors") and (run / CONFIG).is_file():
            return cls(str(path.absolute()), run, path)
        if not (path / CONFIG).is_file() and not (path / HF_CONFIG).is_file():
            raise UsageError(f"{path} is not a run folder or an export: it has no {CONFIG} or {HF_CONFIG}")
        return cls(str(path.absolute()), path)

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).is_file()

    @property
    def is_run(self) -> bool:
        return self.has(CONFIG) and not self.has(WEIGHTS)

    def file(self, name: str) -> Path:
        if self.folder is None:
            advice = "check the name, or download the model and name its folder"
            return hub_file(self.name.removeprefix(HUB_PREFIX), name, advice)
        if not self.has(name):
            raise UsageError(f"{self.folder} has no {name}")
        return self.folder / name

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        """Empty for a folder in our own format."""
        if self.has(CONFIG):
            return {}
        path = self.file(HF_CONFIG)
        try:
            config = json.loads(path.read_bytes())
            return config | {"model_type": config["model_type"]}
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"{path} is not the config of a `transformers` model, or is damaged") from None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By dotted key: all of a run's, and otherwise those that build the model."""
        if not self.hf_config:
            values = read_config(self.file(CONFIG), Path(__file__).parent)
            copied = values.get("data.tokenizer", GPT2) != GPT2 and self.has(TOKENIZER_FILE)
            return values | ({"data.tokenizer": str(self.file(TOKENIZER_FILE).absolute())} if copied else {})
        try:
            if self.hf_config["model_type"] == OWN_CODE:
                values = self.hf_config[OWN_CODE]
            else:
                model, context = our_config(self.hf_config)
                values = {"model": asdict(model), "train": {"seq_len": context, "batch_tokens": context}}
            tokenizer = self.hf_tokenizer
            return flatten(values) | {"data.tokenizer": tokenizer.name, "data.vocab_size": tokenizer.vocab_size}
        except ModelError as error:
            raise UsageError(f"cannot use {self.name}: {error}") from None
        except (LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise UsageError(f"the {HF_CONFIG} of {self.name} lacks a setting, or is damaged ({error})") from None

    @cached_property
    def hf_tokenizer(self) -> Tokenizer:
        size = self.hf_config["vocab_size"]
        if self.folder and self.hf_config["model_type"] == GPT2 and not (self.has(TOKENIZER_FILE) or self.has(MERGES)):
            return Tokenizer(size)
        tokenizer = read_tokenizer(str(self.file(TOKENIZER_FILE).absolute()) if self.folder else self.name)
        if tokenizer.vocab_size > size:
            raise ModelError(f"its tokenizer needs {tokenizer.vocab_size} ids, and its weights have {size}")
        return as_gpt2(tokenizer, cut=self.has(MERGES)) or tokenizer
