"""A length and a batch that suit the user's text, for the default recipe.

Its n-gram tables learn a text by heart, so the validation loss rises as soon as a second pass begins.
"""

import math
import os
import sys
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from gpt_speedrun.data import DataConfig, open_corpus
from gpt_speedrun.harness.config import TrainConfig

MOST_STEPS = 1000  # a few minutes on two cores
SHORTEST_ROW = 128


def fitted(
    train: TrainConfig, data: DataConfig, given: Collection[str], ranks: int | None = None, most: int = 0
) -> TrainConfig:
    """One pass over the text, or the `most` steps of it. The keys that the user has `given` stay as they are."""
    say = partial(print, file=sys.stderr) if os.environ.get("RANK", "0") == "0" else lambda _: None
    tokens = open_corpus(data, SHORTEST_ROW, 1, say).rows_per_pass * SHORTEST_ROW
    if "train.batch_tokens" not in given:
        # A short text needs small batches, to have steps enough. Near 4√tokens was best from 0.1 MB of prose on.
        batch = min(train.batch_tokens, max(SHORTEST_ROW, 2 ** round(math.log2(4 * tokens**0.5))))
        seq_len = train.seq_len if "train.seq_len" in given else min(train.seq_len, batch)
        rows = max(batch // seq_len, ranks or int(os.environ.get("WORLD_SIZE", "1")))
        train = replace(train, seq_len=seq_len, batch_tokens=rows * seq_len)
    batch = round(train.batch_tokens * sum(train.batch_ramp) / len(train.batch_ramp))
    steps = min(most or MOST_STEPS, max(1, tokens // batch))
    share = f"{steps * batch / tokens:.0%} of the text's {tokens:,} training tokens"
    say(f"this run takes {steps} steps and reads {share}; train.steps sets another length")
    return replace(train, steps=steps, val_every=train.val_every if "train.val_every" in given else None)
