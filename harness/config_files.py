"""Builds a typed config from YAML files with `extends:` and from `key=value` overrides.

Values are data. `${...}` is never expanded, so a config from someone else cannot read the environment.
"""

import dataclasses
import difflib
import math
import re
import typing
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, Literal

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .errors import UsageError
from .files import user_path

MAX_CONFIG_BYTES = 2**20
DOLLAR = "\ue024"  # stands in for $ while omegaconf reads or writes YAML, where it would parse ${...}
KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
    list[int]: "a list of whole numbers such as [1,2]",
    list[float]: "a list of numbers such as [1,2]",
    list[str]: "a list such as [a,b]",
    Any: "a finite number, text or a list",
}
type_hints = cache(typing.get_type_hints)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def settings(config: Any) -> dict[str, Any]:
    """Every value of a config dataclass, by dotted key."""
    return flatten(dataclasses.asdict(config))


def replaced(value: Any, old: str, new: str) -> Any:
    """`value` with `old` replaced in every string in it."""
    if isinstance(value, dict):
        return {key: replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def parse(text: str) -> Any:
    return replaced(OmegaConf.to_container(OmegaConf.create(text.replace("$", DOLLAR))), DOLLAR, "$")


def key_types(schema: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in type_hints(schema).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from key_types(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


def field_of(key: str, kinds: Mapping[str, Any]) -> str:
    """`key`, or the dict in the schema that it lies in."""
    outer = key
    while outer := outer.rpartition(".")[0]:
        if kinds.get(outer) == dict[str, Any]:
            return outer
    return key


def type_of(key: str, kinds: Mapping[str, Any]) -> Any:
    """None for an unknown key. A dict in the schema takes any keys, and is itself only a section."""
    if field_of(key, kinds) != key:
        return Any
    return None if kinds.get(key) == dict[str, Any] else kinds.get(key)


def describe(kind: Any) -> str:
    if kind in KINDS:
        return KINDS[kind]
    if typing.get_origin(kind) is list:  # of sections
        keys = ", ".join(f"{key}: ..." for key, _ in key_types(typing.get_args(kind)[0]))
        return f"a list of {{{keys}}}, where the first key is needed"
    return " or ".join(map(str if typing.get_origin(kind) is Literal else describe, typing.get_args(kind)))


def find_config(name: str, recipes: Path, beside: Path = Path()) -> Path:
    """The file that `name` means: a path relative to `beside`, a recipe, or such a path less its extension."""
    for path in (beside / user_path(name), recipes / f"{name}.yaml", recipes / name, beside / f"{name}.yaml"):
        if path.is_file():
            return path
    if (beside / user_path(name)).is_dir():
        raise UsageError(f"{name} is not a run folder; to train on the text or shards in it, write data.source={name}")
    known = sorted(path.relative_to(recipes).with_suffix("").as_posix() for path in recipes.rglob("*.yaml"))
    raise UsageError(f"{name} is not a config file, a run folder or a recipe; the recipes are {', '.join(known)}")


def read_config(path: Path, recipes: Path) -> dict[str, Any]:
    """The settings in a YAML file and in those it extends, by dotted key."""
    return {key: value for values in read_layers(path, recipes).values() for key, value in values.items()}


def read_layers(path: Path, recipes: Path, children: Sequence[Path] = ()) -> dict[Path, dict[str, Any]]:
    """The same for each file apart, from the one that extends no other."""
    if path.resolve() in children:
        raise UsageError(f"{path} extends itself; remove one `extends:` from the circle")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UsageError(f"{path} is over {MAX_CONFIG_BYTES} bytes, too large for a config; text goes in data.source")
    hint = "" if path.suffix in (".yaml", ".yml") else "; text goes in data.source"
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not isinstance(yaml.compose(text), yaml.MappingNode | None):
            raise UsageError(f"{path} is not a config; it needs lines of `key: value`{hint}")
        values = flatten(parse(text))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}, is not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise UsageError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from None
    if (parent := values.pop("extends", None)) is None:
        return {path.resolve(): values}
    inherited = read_layers(find_config(str(parent), recipes, path.parent), recipes, [*children, path.resolve()])
    return inherited | {path.resolve(): values}


def read_overrides(overrides: Sequence[str], schema: type) -> dict[str, Any]:
    """`key=value` arguments by dotted key. Values are YAML, except that text keys take theirs as typed."""
    kinds, values = dict(key_types(schema)), {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UsageError(f"{override} is not a setting; write key=value, such as train.steps=100")
        options = typing.get_args(kind := type_of(key, kinds)) or (kind,)
        is_list = list[str] in (kind, *options) and text.startswith("[") and text.endswith("]")
        if str in options and text != "null" and not is_list:
            values[key] = text
            continue
        try:
            values |= flatten({key: parse(f"value: {text}")["value"]})
        except (yaml.YAMLError, OmegaConfBaseException):
            values[key] = text  # `build` says what the key takes
    return values


def literal(value: Any, typed: bool) -> Any:
    """`value` as omegaconf must be given it to keep it unchanged. For a `typed` key, 1e3 is a whole number too."""
    if isinstance(value, list):
        return [literal(item, typed) for item in value]
    if isinstance(value, dict):
        return {key: literal(item, typed) for key, item in value.items()}
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return int(value) if typed and isinstance(value, float) and value.is_integer() else value


def nearest(key: str, values: Mapping[str, Any], known: Collection[str]) -> str:
    """The known key that a misspelt one most likely means. Where a section has a `use`, the one in use comes first."""
    section, _, name = key.rpartition(".")
    if (in_use := f"{section}.{values.get(f'{section}.use')}.{name}") in known:
        return in_use
    namesakes = [other for other in known if other.endswith(f".{name}")]
    return difflib.get_close_matches(key, namesakes or known, 1, 0)[0]


@cache
def holder(kind: Any) -> type:
    """A schema of one field. omegaconf would take longer to wrap a whole config than a small run takes to train."""
    return dataclasses.make_dataclass("Holder", [("value", kind)])


def build[T](schema: type[T], values: Mapping[str, Any]) -> T:
    """The schema's defaults with `values` set, each checked against its type."""
    kinds, config = dict(key_types(schema)), schema()
    for key, value in values.items():
        if (kind := type_of(key, kinds)) is None:
            if inner := [known for known in kinds if known.startswith(f"{key}.")] + [f"{key}.lr"] * (key in kinds):
                if value is None:  # a heading whose lines are all commented out
                    continue
                raise UsageError(f"{key} is a section, not a setting; did you mean {inner[0]}?")
            raise UsageError(
                f"unknown key {key}; did you mean {nearest(key, settings(schema()) | dict(values), kinds)}?"
            )
        if isinstance(value, int | float) and str in (typing.get_args(kind) or (kind,)):
            raise UsageError(f"{key} takes text, but YAML reads its value as {value!r}; put it in quotes")
        if kind in (list[int], list[float], list[str]) and not isinstance(value, list):
            value = [value]
        field = field_of(key, kinds)
        *sections, name = field.split(".")
        section, place = reduce(getattr, sections, config), f"value{key.removeprefix(field)}"
        if field == key and repr(value) == repr(getattr(section, name)):  # as most of a saved config's values are
            continue
        held = OmegaConf.structured(holder(kinds[field])(literal(getattr(section, name), typed=False)))
        try:
            with warnings.catch_warnings(action="ignore"):  # about conversions such as 1 to 1.0, which are wanted
                OmegaConf.update(held, place, literal(value, kind is not Any))
            stored = OmegaConf.select(held, place, throw_on_missing=True)
            items = typing.cast(list, OmegaConf.to_object(stored)) if OmegaConf.is_list(stored) else [stored]
            if any(isinstance(item, float) and not math.isfinite(item) for item in items):
                raise ValueError(value)
            setattr(section, name, typing.cast(Any, OmegaConf.to_object(held)).value)
        except (OmegaConfBaseException, ValueError, TypeError):
            raise UsageError(f"{key} is {value!r}; it must be {describe(kind)}") from None
    return config


def to_yaml(config: Any) -> str:
    """A config dataclass, or a tree of settings, as YAML."""
    tree = config if isinstance(config, dict) else dataclasses.asdict(config)
    return OmegaConf.to_yaml(replaced(tree, "$", DOLLAR)).replace(DOLLAR, "$")
