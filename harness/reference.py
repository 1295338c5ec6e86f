"""The reference of a config schema, from the comment above each of its fields."""

import inspect
import json
from collections.abc import Iterator
from dataclasses import asdict, fields, is_dataclass
from typing import Any, get_args, get_type_hints

from .config_files import describe


def comments(schema: type) -> dict[str, str]:
    found, above = {}, []
    for line in map(str.strip, inspect.getsource(schema).splitlines()):
        if line.startswith("# "):
            above.append(line[2:])
        else:
            found[line.partition(":")[0]], above = " ".join(above), []
    return found


def entries(config: Any, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Each key with its value in `config` and its meaning."""
    meanings: dict[str, str] = {}
    for schema in reversed(type(config).__mro__[:-1]):
        meanings |= comments(schema)
    kinds = get_type_hints(type(config))
    for name in (field.name for field in fields(config)):
        value = getattr(config, name)
        if is_dataclass(value):
            yield from entries(value, f"{prefix}{name}.")
            continue
        has_choices = any(isinstance(option, str) for option in get_args(kinds[name]))
        choices = f" ({describe(kinds[name])})" if has_choices else ""
        yield (
            prefix + name,
            value if isinstance(value, str) else json.dumps(value, default=asdict),
            meanings[name] + choices,
        )


def markdown(config: Any) -> str:
    rows = [f"| `{key}` | `{value}` | {meaning} |" for key, value, meaning in entries(config)]
    return "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows])
