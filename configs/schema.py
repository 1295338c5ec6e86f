"""The whole config: each library's settings under one key, and how a command line becomes one."""

# Every command imports MISTAKES, and some read no config.
__lazy_modules__ = [
    "gpt_speedrun.configs.fitting",
    "gpt_speedrun.configs.origin",
    "gpt_speedrun.configs.starting",
    "gpt_speedrun.harness.config_files",
    "gpt_speedrun.harness.run_folder",
    "gpt_speedrun.harness.source",
]

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpt_speedrun.configs.fitting import fitted
from gpt_speedrun.configs.origin import Origin
from gpt_speedrun.configs.starting import FINETUNE, INIT_FROM, Layers, merged, refuse_misfit, starting_from
from gpt_speedrun.data import resumed_tokenizer, settled
from gpt_speedrun.data.config import DataConfig, DataError
from gpt_speedrun.harness.config import RunConfig, TrainConfig, WandbConfig
from gpt_speedrun.harness.config_files import build, find_config, read_config, read_layers, read_overrides
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import user_path
from gpt_speedrun.harness.run_folder import CONFIG, WEIGHTS
from gpt_speedrun.harness.source import original_code_advice
from gpt_speedrun.model.config import ModelConfig, ModelError
from gpt_speedrun.optim.config import OptimConfig, OptimError

RECIPES = Path(__file__).parent
DEFAULT_RECIPE = "quickstart"
FOR_STDLIB = (DEFAULT_RECIPE, "smoke")
# What ends a command with one line and status 2. OSError covers a missing permission and a full disk.
MISTAKES = (UsageError, DataError, ModelError, OptimError, OSError)


@dataclass
class Config:
    # Decides the initial weights, the order of the data and every other random choice.
    seed: int = 0
    run: RunConfig = field(default_factory=RunConfig)
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def check(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"seed is {self.seed}; it must be from 0 to {2**32 - 1}")
        for section in (self.data, self.model, self.train, self.optim):
            section.check()
        if self.data.weights and any(self.train.document_tokens):
            raise UsageError("data.weights mixes whole rows, and not documents; train.document_tokens=0 would work")
        if self.model.record.tied_until and self.optim.head.use != self.optim.embedding.use:
            raise UsageError(
                "tied tables need one optimizer, and optim.head.use and optim.embedding.use differ; "
                "model.record.tied_until=0 would work"
            )


def resumed(folder: Path, run_dir: str | None) -> dict[str, Any]:
    """The settings of the run in `folder`, which can only go on there."""
    if (folder / WEIGHTS).exists():
        raise UsageError(
            f"{folder} is an export and cannot be resumed; write {INIT_FROM}={folder} to train on from it, "
            f"or name its run's {CONFIG} to train anew"
        )
    if not run_dir or user_path(run_dir).resolve() != folder.resolve():
        raise UsageError(f"{folder} resumes only in place; to repeat it from the start, name {folder / CONFIG}")
    values = read_config(folder / CONFIG, RECIPES)
    with original_code_advice(folder, "train"):
        data = build(Config, values).data
    return values | {"data.tokenizer": resumed_tokenizer(data, folder)}


def load(arguments: Sequence[str], fit: bool = True, ranks: int | None = None) -> Config:
    """The config for `[CONFIG] [key=value ...]`, where CONFIG is a YAML file, a recipe's name or a run folder.

    To `fit` the default recipe's length to a user's text, this prepares the text. Its batch then suits `ranks`, which
    by default are those of this launch.
    """
    name, overrides = DEFAULT_RECIPE, arguments
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).exists()):
        name, overrides = arguments[0], arguments[1:]
    changes = read_overrides(overrides, Config)
    layers: Layers = {}
    if resuming := (Path(name) / CONFIG).is_file():
        layers[Path(name)] = resumed(Path(name), changes.get("run.dir", name)) | {"run.dir": name}
    elif overrides is not arguments or not changes.get(INIT_FROM):
        layers |= read_layers(find_config(name, RECIPES), RECIPES).items()
    layers["the command"] = changes
    start = merged(layers).get(INIT_FROM)
    if origin := Origin.find(start) if isinstance(start, str) and not resuming else None:
        layers = starting_from(origin, layers)

    # What is `given` on top of a recipe for stdlib may be other data, which its target and length do not suit.
    recipe, values, given = None, dict[str, Any](), dict[str, Any]()
    for path, layer in layers.items():
        given |= layer
        if isinstance(path, Path) and path.parent == RECIPES.resolve() and path.stem in (*FOR_STDLIB, FINETUNE.stem):
            recipe, values, given = path.stem, values | given, {}
    config = build(Config, values | given)
    config.check()
    config = replace(config, data=settled(config.data.absolute(), insisted=changes))
    if origin:
        refuse_misfit(origin, config.data, config.model, config.train.context)
    own = build(Config, values).data.absolute() if recipe else config.data
    keys = ("source", "val_source", "vocab_size", "tokenizer")
    other = [key for key in keys if getattr(config.data, key) != getattr(own, key)]
    if other and "train.target_loss" not in given:
        config.train.target_loss = None
    if fit and recipe == DEFAULT_RECIPE and "source" in other and "train.steps" not in given:
        config.train = fitted(config.train, config.data, given, ranks)
    if fit and recipe == FINETUNE.stem and "train.steps" not in given:
        config.train = fitted(config.train, config.data, [*given, "train.val_every"], ranks, most=config.train.steps)
    return config
