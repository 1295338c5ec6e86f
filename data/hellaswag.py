"""HellaSwag (Zellers et al., 2019): a sentence's start, four endings, and which of them is right."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from .config import DataError, local_path

DATASET = "Rowan/hellaswag"


class Question(NamedTuple):
    context: str
    endings: list[str]
    answer: int


def questions(file: str | None) -> Iterator[Question]:
    """From a JSON Lines file with `ctx`, `endings` and `label`, or else the validation split on Hugging Face."""
    for number, record in _local(file) if file else _published():
        try:
            fields = json.loads(record) if isinstance(record, bytes) else record
            question = Question(fields["ctx"], fields["endings"], int(fields["label"]))
            texts = [question.context, *question.endings] if isinstance(question.endings, list) else []
            if not 0 <= question.answer < len(texts) - 1 or not all(isinstance(text, str) for text in texts):
                raise ValueError(question)
        except (KeyError, TypeError, ValueError):
            raise DataError(
                f"{file or DATASET}, line {number}, is not a question; it needs JSON with ctx, endings and label"
            ) from None
        yield question


def _local(file: str) -> Iterator[tuple[int, Any]]:
    return ((n, line) for n, line in enumerate(local_path(file).read_bytes().splitlines(), 1) if line.strip())


def _published() -> Iterator[tuple[int, Any]]:
    from datasets import load_dataset

    try:
        return enumerate(load_dataset(DATASET, split="validation"), 1)
    except Exception as error:  # the client's own errors and its HTTP library's share no narrower base
        raise DataError(
            f"cannot download {DATASET} ({type(error).__name__}); name a local copy with --hellaswag FILE"
        ) from None
