"""The rows of sharded tables in a checkpoint: who writes each part, and how it gets back to its owner.

A table is cut into the same parts on any number of ranks. A part holds its rows of the weights and of the optimizer's
state. Only one part at a time is copied to a host for saving, and the whole table is never on one rank.
"""

import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from .ranks import Ranks

Entries = dict[str, Tensor]  # keyed as in a file
Shares = Mapping[str, Any]  # each sharded table's `model.ngrams.Share`, by name


def folder_of(path: Path) -> Path:
    return path.with_suffix(".tables")


def parts(path: Path, cuts: Mapping[str, list[int]]) -> Iterator[tuple[str, range, Path]]:
    """Each part of the checkpoint at `path`: its table, its rows and its file."""
    for name, starts in cuts.items():
        for start, end in pairwise(sorted(set(starts))):
            yield name, range(start, end), folder_of(path) / f"{name}.{start:010}.safetensors"


def by_rows(entries: Entries, name: str) -> Entries:
    """The entries that have something for each row of that table."""
    mine = (key for key in entries if key == f"model/{name}" or key.startswith(f"optim/{name}/"))
    return {key: entries[key] for key in mine if entries[key].ndim and not key.endswith("/layout")}


def write_parts(path: Path, own: Entries, shares: Shares, ranks: Ranks, write: Callable[[Path, Entries], None]) -> None:
    """Each rank writes its own. Rank 0 does so for any whose node does not have the run folder."""
    folder = folder_of(path)
    mark = folder / ranks.share(uuid.uuid4().hex)

    def make_folder() -> None:
        shutil.rmtree(folder, ignore_errors=True)  # of a save that was cut short
        folder.mkdir(parents=True)
        mark.touch()

    ranks.on_first(make_folder)
    remote = ranks.max(*(rank == ranks.rank and not mark.exists() for rank in range(ranks.size)))
    for name, rows, file in parts(path, {name: share.cuts for name, share in shares.items()}):
        owner = next(rank for rank, end in enumerate(shares[name].bounds[1:]) if rows.start < end)
        writer, start = 0 if remote[owner] else owner, rows.start - shares[name].own.start
        if ranks.rank in (owner, writer):
            part = {key: t[start : start + len(rows)] for key, t in by_rows(own, name).items() if ranks.rank == owner}
            part = ranks.hand_over(part, owner, writer)
            if ranks.rank == writer:
                write(file, part)
    ranks.wait()
    ranks.on_first(mark.unlink)


def read_parts(
    path: Path,
    empty: Entries,
    cuts: Mapping[str, list[int]],
    bounds: Mapping[str, list[int]],
    ranks: Ranks,
    read: Callable[[Path], Entries],
) -> Entries:
    """This rank's rows of each entry that `empty` has with none. Rank 0 reads each part and sends it on."""
    own = Entries()
    for name in cuts:
        first, last = bounds[name][ranks.rank : ranks.rank + 2]
        own |= {key: t.new_zeros(last - first, *t.shape[1:]) for key, t in by_rows(empty, name).items()}
    for name, rows, file in parts(path, cuts):
        part = read(file) if ranks.rank == 0 else {}
        for owner, (first, last) in enumerate(pairwise(bounds[name])):
            start, end = max(first, rows.start), min(last, rows.stop)
            if start < end and ranks.rank in (0, owner):
                piece = ranks.hand_over(
                    {k: t[start - rows.start : end - rows.start] for k, t in part.items()}, 0, owner
                )
                for key in piece if ranks.rank == owner else ():
                    own[key][start - first : end - first] = piece[key]
    return own
