"""Any tokenizer, as the `tokenizer.json` of the `tokenizers` library. Only encoding needs the library itself."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .cache import json_digest, stamp
from .config import GPT2, HUB_PREFIX, MAX_VOCAB_SIZE, TOKENIZER_FILE, DataError, local_path
from .ranked import Ranked, ranked
from .tokenizer import MARKER, Tokenizer, added_token, from_letters, hub_file

if TYPE_CHECKING:
    import tokenizers

# What stands before each document: the first of these that a tokenizer has. llm.c's Llama 3 shards have the second.
SEPARATORS = (MARKER, "<|begin_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[SEP]", "[EOS]")


class FileTokenizer(Tokenizer):
    """The file's own ids. If it has none of the SEPARATORS, end-of-text is added as its last."""

    def __init__(self, spec: dict[str, Any], name: str) -> None:
        self.name, self.refusal = name, ""
        self.spec = spec | {"truncation": None, "padding": None, "added_tokens": list(spec.get("added_tokens") or [])}
        if spec["model"].get("dropout"):
            self.spec["model"] = spec["model"] | {"dropout": None}
        vocab, added = spec["model"]["vocab"], self.spec["added_tokens"]
        ids = vocab if isinstance(vocab, dict) else {piece: token for token, (piece, _) in enumerate(vocab)}
        ids = ids | {token["content"]: token["id"] for token in added}
        marker = next((name for name in SEPARATORS if name in ids), MARKER)
        if marker not in ids:
            ids[marker] = max(ids.values()) + 1
            added.append(added_token(ids[marker]))
        self.end_of_text, self.vocab_size = ids[marker], max(ids.values()) + 1
        if {*map(type, ids.values())} != {int} or min(ids.values()) < 0 or self.vocab_size > MAX_VOCAB_SIZE:
            raise ValueError(f"its ids are not all whole numbers from 0 to {MAX_VOCAB_SIZE - 1:,}")
        self._last = {step["type"]: step for step in _steps(spec.get("decoder") or spec.get("pre_tokenizer"))}
        self._pieces = {token: piece for piece, token in ids.items()}
        first = [*_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))]
        self.prepends_space = any(step["type"] == "Prepend" for step in first)  # to any text, even one that has one
        self.adds_space = self.prepends_space or any(
            step.get("add_prefix_space") or step.get("prepend_scheme", "never") != "never" for step in first
        )

    @cached_property
    def fingerprint(self) -> str:
        parts = [self.spec.get(key) for key in ("normalizer", "pre_tokenizer", "added_tokens", "model")]
        return json_digest(json.dumps(parts, sort_keys=True))

    @cached_property
    def for_tiktoken(self) -> Ranked | None:
        return ranked(self.spec, self.end_of_text)

    @cached_property
    def library(self) -> "tokenizers.Tokenizer":
        import tokenizers  # here, since a machine that only trains from shards may lack it

        try:
            library = tokenizers.Tokenizer.from_str(json.dumps(self.spec))
        except Exception as error:  # the library raises no narrower class
            raise DataError(f"tokenizers {tokenizers.__version__} cannot read {self.name}: {error}") from None
        for token in self.spec["added_tokens"]:
            if not token["special"] and (used := library.token_to_id(token["content"])) != token["id"]:
                raise DataError(f"{self.name} gives {token['content']!r} the id {token['id']}; change that to {used}")
        library.encode_special_tokens = True  # which takes them as text
        return library

    def encode(self, text: str) -> list[int]:
        return self.encode_each([text.encode(errors="replace").decode()])[0]

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        library = self.library
        try:
            encoded = [found.ids for found in library.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # as when the text has a character that it lacks, and it has no id for those
            raise DataError(f"{self.name} cannot encode the text: {error}") from None
        return [self._spelt_out(ids) if self.end_of_text in ids else ids for ids in encoded]

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.token_bytes[token] for token in ids)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """Each token's text in mid-document. The library decodes only whole texts, and never to part of a character."""
        pieces = [self._pieces.get(token, "") for token in range(self.vocab_size)]
        steps, model = self._last, self.spec["model"]
        if "ByteLevel" in steps:
            spelt = from_letters(pieces)
        elif prefix := model.get("continuing_subword_prefix"):
            spelt = [
                (piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}").encode() for piece in pieces
            ]
        elif model.get("type") == "WordLevel" and {"Whitespace", "WhitespaceSplit"} & set(steps):
            spelt = [f" {piece}".encode() for piece in pieces]
        else:
            space = model.get("end_of_word_suffix") or steps.get("Metaspace", {}).get("replacement", "▁")
            spelt = [
                bytes.fromhex(piece[3:5])
                if re.fullmatch(r"<0x[0-9A-F]{2}>", piece)
                else piece.replace(space, " ").encode()
                for piece in pieces
            ]
        for token in self.spec["added_tokens"]:
            spelt[token["id"]] = token["content"].encode()
        return spelt

    def at_hand(self) -> bool:
        return True

    def is_lossless(self) -> bool:
        return self.for_tiktoken is not None and bool(self.for_tiktoken.ids.min() >= 0)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"tokenizer": TOKENIZER_FILE}

    def save(self, folder: Path) -> None:
        self._save_spec(folder)

    def _spelt_out(self, ids: list[int]) -> list[int]:
        """A Unigram model finds end-of-text in a text as it would any piece. There it must not part two documents."""
        letters = self.library.encode_batch_fast(list(self._pieces[self.end_of_text]), add_special_tokens=False)
        instead = [token for letter in letters for token in letter.ids if token != self.end_of_text]
        return [each for token in ids for each in (instead if token == self.end_of_text else [token])]


def read_tokenizer(name: str) -> FileTokenizer:
    """From `hf:owner/name`, a file, or a folder that has a tokenizer.json."""
    if name.startswith(HUB_PREFIX):
        advice = f"check the name, or download its {TOKENIZER_FILE} and name that"
        path = hub_file(name.removeprefix(HUB_PREFIX), TOKENIZER_FILE, advice)
    elif (path := local_path(name)).is_dir():
        path /= TOKENIZER_FILE
    if not path.is_file():
        raise DataError(
            f"there is no tokenizer at {path}; name {GPT2}, hf:owner/name or a {TOKENIZER_FILE}, "
            "such as `prepare --tokenizer train` writes"
        )
    return _read(path, name, str(stamp(path)))


@lru_cache(4)
def _read(path: Path, name: str, _stamp: str) -> FileTokenizer:
    try:
        return FileTokenizer(json.loads(path.read_bytes()), name)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        why = f": {error}" if isinstance(error, ValueError) else ""
        raise DataError(f"{path} is not a {TOKENIZER_FILE} of the `tokenizers` library, or is damaged{why}") from None


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A normalizer, a pre-tokenizer or a decoder, and those in it if it is a sequence."""
    if part:
        yield part
        for inner in part.get("normalizers") or part.get("decoders") or part.get("pretokenizers") or []:
            yield from _steps(inner)
