"""What lets one line of `config.py` offer a new optimizer to a role, without importing torch."""

from dataclasses import dataclass, field, make_dataclass
from inspect import get_annotations
from typing import Any, Literal, dataclass_transform


def settings(**defaults: bool | int | float | str) -> Any:
    """An optimizer's keyword arguments, `lr` among them, as config keys. Each takes values of its default's type."""
    meaning = {"meaning": "A keyword argument of this optimizer."}
    keys = [(name, type(value), field(default=value, metadata=meaning)) for name, value in defaults.items()]
    return make_dataclass("Settings", keys)


@dataclass_transform()
def choice[T](section: type[T]) -> type[T]:
    """A dataclass whose `use` names one of its other fields. `name = settings(...)` is a field too."""
    kinds = get_annotations(section)
    for name, value in list(vars(section).items()):
        if isinstance(value, type):
            kinds[name] = value
            setattr(section, name, field(default_factory=value))
    section.__annotations__ = kinds | {"use": Literal[tuple(name for name in kinds if name != "use")]}
    return dataclass(section)
