"""What a user of `tokenizers` would write in place of `prepare`, on the files in FOLDER/many.

python _peer_tokenizers.py FOLDER IDS      trains a tokenizer of so many ids; 0 reads FOLDER/tokenizer.json
"""

import sys
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import tokenizers


def main(folder: Path, trained_ids: int) -> None:
    def documents() -> Iterator[str]:
        return (path.read_text(encoding="utf-8") for path in sorted((folder / "many").iterdir()))

    if trained_ids:
        library = tokenizers.ByteLevelBPETokenizer()
        library.train_from_iterator(documents(), trained_ids, show_progress=False)
        library.save(str(folder / "tokenizer.json"))
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    dtype = np.min_scalar_type(library.get_vocab_size() - 1)
    with (folder / "tokens.bin").open("wb") as file:
        for batch in batched(documents(), 1024):
            encoded = library.encode_batch_fast(batch, add_special_tokens=False)
            np.concatenate([np.array(found.ids, dtype) for found in encoded]).tofile(file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
