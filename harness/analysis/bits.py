"""Losses per token mean nothing across tokenizers. On one text, bits per byte do."""

from collections.abc import Sequence
from dataclasses import replace

from .curves import Run
from .groups import Group

SAME_TEXT = "give them one data.val_source and one data.val_bytes, and tokenizers that keep the text as it is"


def tokenizer_of(run: Run) -> tuple[object, ...]:
    return run.settings.get("data.tokenizer", "gpt2"), run.settings.get("data.vocab_size")


def in_one_unit(groups: Sequence[Group]) -> list[Group]:
    """If some scored the first group's text in other tokens, all that scored it get their losses in bits per byte."""
    text = groups[0].runs[0].text
    if not text or len({group.runs[0].validation for group in groups if group.runs[0].text == text}) == 1:
        return list(groups)
    return [_in_bits(group) if group.runs[0].text == text else group for group in groups]


def _in_bits(group: Group) -> Group:
    def converted(run: Run) -> Run:
        scale = run.bits_per_nat or 1
        curve = [point._replace(loss=scale * point.loss) for point in run.curve]
        target = run.target and scale * run.target
        return replace(run, curve=curve, target=target, validation=run.text, bits_per_nat=1, in_bits=True)

    return Group(group.name, list(map(converted, group.runs)), group.shorter and _in_bits(group.shorter))
