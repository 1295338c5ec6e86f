"""Moves only the rows of sparse tables that a step reads, and never makes the host wait for the device.

The rows follow from the tokens, so the hosts work them out and tell each other how many they want. Every message
then has its exact size. A rank's copy of another's row is out of date, or absent, until it is fetched.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .base import state_dtype
from .collectives import Collectives, wait
from .exchange import Exchange
from .row_adam import by_rows
from .sharding import RowShard

Counts = list[list[int]]  # rows, by table and then by rank
HEADROOM = 1.5  # of a new buffer over the rows that first needed it


class RowExchange(Exchange):
    """Four collectives serve all the tables: the hosts' counts, the ids, and then rows and gradients in `dtype`."""

    shards: Sequence[RowShard]

    def __init__(self, shards: Sequence[RowShard], collectives: Collectives, dtype: torch.dtype) -> None:
        super().__init__(shards, sparse=True)
        self.collectives, self.dtype = collectives, dtype
        self.held: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}  # buffers, by table and size of batch

    def fetch(self, rows: Mapping[str, Tensor]) -> None:
        """A table that `rows` leaves out is fetched whole."""
        rows = {s.name: rows[s.name] if s.name in rows else torch.arange(s.bounds[-1]) for s in self.shards}
        self.batch = max(rows[shard.name].numel() for shard in self.shards)
        wanted = [rows[shard.name].unique() for shard in self.shards]  # sorted, and so in order of their owners
        cuts = [torch.searchsorted(ids, torch.tensor(s.bounds)) for s, ids in zip(self.shards, wanted, strict=True)]
        counts, each = torch.stack(cuts, 1).diff(dim=0), [1] * self.collectives.size
        asked = torch.empty_like(counts)
        wait(self.collectives.all_to_all(asked, counts, each, each))
        self.wanted_counts, self.asked_counts = counts.T.tolist(), asked.T.tolist()

        device = self.shards[0].param.device
        # A copy from memory that is not pinned may wait for the GPU.
        self.wanted = [
            (ids.pin_memory() if device.type == "cuda" else ids).to(device, non_blocking=True) for ids in wanted
        ]
        self.asked = self._swap(self.wanted, self.wanted_counts, self.asked_counts)
        answers = [s.local[ids - s.first_row].to(self.dtype) for s, ids in zip(self.shards, self.asked, strict=True)]
        answers = self._swap(answers, self.asked_counts, self.wanted_counts)
        for shard, ids, values, cut in zip(self.shards, self.wanted, answers, cuts, strict=True):
            shard.receive(ids, values, slice(*cut[self.collectives.rank :][:2].tolist()))

    def start_reduce(self) -> None:
        sums = []
        for shard, wanted in zip(self.shards, self.wanted, strict=True):
            total = shard.local.new_zeros(len(wanted), shard.local.size(1), dtype=state_dtype(shard.local))
            if (grad := shard.sparse_gradient(wanted)) is not None:
                total.index_add_(0, grad[0], grad[1].to(total.dtype))
            sums.append(total.to(self.dtype))
        self.grads = self._swap(sums, self.wanted_counts, self.asked_counts)

    def finish_reduce(self) -> None:
        """The optimizer gets a lasting buffer, padded with zeros for rows that it has anyway. A full one grows."""
        for shard, asked, grad in zip(self.shards, self.asked, self.grads, strict=True):
            if not (count := len(asked)):  # the optimizer must still count the step
                shard.local.grad = by_rows(asked, grad.to(shard.local.dtype), shard.local.shape)
                continue
            if (key := (shard.name, self.batch)) not in self.held or len(self.held[key][0]) < count:
                size = int(HEADROOM * count)
                self.held[key] = asked.new_empty(size), shard.local.new_empty(size, grad.size(1))
            ids, values = self.held[key]
            torch.sub(asked.repeat(-(-len(ids) // count))[: len(ids)], shard.first_row, out=ids)
            values[:count].copy_(grad)
            values[count:].zero_()
            shard.local.grad = by_rows(ids, values, shard.local.shape)
        del self.wanted, self.asked, self.grads

    def buffers(self) -> list[Tensor]:
        return [tensor for pair in self.held.values() for tensor in pair]

    def _swap(self, tables: list[Tensor], sent: Counts, received: Counts) -> list[Tensor]:
        """Sends each rank its rows of each of `tables`, all as one message. Returns the rows that came, by table."""
        widths = [table.shape[1:].numel() for table in tables]
        going, coming = (torch.tensor(counts).T * torch.tensor(widths) for counts in (sent, received))  # [rank, table]
        by_rank = zip(*(table.split(counts) for table, counts in zip(tables, sent, strict=True)), strict=True)
        out = torch.cat([rows.flatten() for message in by_rank for rows in message])
        into = out.new_empty(int(coming.sum()))
        wait(self.collectives.all_to_all(into, out, coming.sum(1).tolist(), going.sum(1).tolist()))
        parts = into.split(coming.flatten().tolist())
        return [torch.cat(parts[i :: len(tables)]).view(-1, *table.shape[1:]) for i, table in enumerate(tables)]
