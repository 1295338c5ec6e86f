"""Ends every rank when one fails, even those that are busy, or that wait for it where no error can reach them.

A thread on each rank exchanges news with all the others whatever the run is doing, so a slow rank is in no danger.
"""

import os
import socket
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from .errors import report

JOIN = timedelta(seconds=60)  # for a rank to start, once torchrun has found all the nodes
SILENCE = timedelta(minutes=5)  # for a node that freezes or loses power. A process that dies is noticed at once
BEAT = 0.25  # seconds between exchanges
GRACE = 5  # seconds for a rank to finish a save, or to report a mistake of its own
NEWS = np.dtype([("status", "u1"), ("cause", "S2047")])


class Watch:
    def __init__(self, rank: int, size: int) -> None:
        """Waits for the other ranks. `store` is then where they meet."""
        self.rank, self.size, self.ending = rank, size, threading.Event()
        self.news = 0, b""
        self.status, self.cause = 1, "lost contact with a rank that died or froze; see the other nodes' output"
        try:
            store, *_ = next(dist.rendezvous("env://", timeout=JOIN))
            self.store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
            self.group: Any = dist.ProcessGroupGloo(dist.PrefixStore("watch", self.store), rank, size, JOIN)
            store.set_timeout(dist.default_pg_timeout)  # NCCL's ranks meet here later, each when it has compiled
        except RuntimeError as error:
            advice = "see the other nodes' output, or name the network interface in GLOO_SOCKET_IFNAME"
            self.cause = f"the ranks could not all connect ({error}); {advice}"
            self.exit()
        self.thread = threading.Thread(target=self.listen, daemon=True)
        self.thread.start()

    def listen(self) -> None:
        heard = np.zeros(self.size, NEWS)
        with suppress(RuntimeError):  # contact is lost
            while not any(heard["cause"]):
                self.ending.wait(BEAT)
                heard[self.rank] = self.news
                self.group.allreduce(torch.from_numpy(heard.view("u1")), dist.ReduceOp.MAX, SILENCE).wait()
            worst = heard[heard["status"].argmax()]
            status, cause = worst["status"], worst["cause"]
            if not (status and heard["status"][self.rank] < status):
                status = 0  # no other rank has worse news than this one
            self.status, self.cause = int(status), cause.decode(errors="replace")
        if self.status and not self.ending.wait(GRACE):
            self.exit()

    def end(self, error: BaseException | None = None) -> None:
        """Tell the other ranks how this one ends. If `error` only follows from the failure of one of them, exit."""
        status = 2 if isinstance(error, ValueError | OSError) else int(error is not None)
        cause = error if status == 2 else repr(error)
        self.news = status, f"rank {self.rank} on {socket.gethostname()}: {cause}".encode(errors="backslashreplace")
        self.ending.set()
        self.thread.join()
        del self.group  # which stops its threads
        if self.status and isinstance(error, RuntimeError):
            self.exit()

    def exit(self) -> NoReturn:
        """At once: an orderly exit could wait for a collective that will never finish."""
        report(self.cause)
        sys.stderr.flush()
        os._exit(self.status)
