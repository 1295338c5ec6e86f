"""What a user of `transformers` would write in place of `sample --temperature 0`, `eval`, fine-tuning and `export`.

python _peer_transformers.py MODEL sample TOKENS PROMPT
python _peer_transformers.py MODEL eval TOKENS FILE
python _peer_transformers.py MODEL tune TOKENS FILE OUT
python _peer_transformers.py MODEL export 0 "" OUT
"""

import sys
from pathlib import Path
from typing import Any

ROW = 1024  # tokens in a step of fine-tuning, and in its validation


def main(name: str, task: str, count: int, text: str, out: str = "") -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, tokenizer = model.to(device), AutoTokenizer.from_pretrained(name)
    text = Path(text).read_text(encoding="utf-8") if task in ("eval", "tune") else text
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text, add_special_tokens=False)]], device=device)

    def loss(first: int, length: int) -> torch.Tensor:
        logits = model(ids[:, first : first + length], use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits, ids[0, first + 1 : first + length + 1], reduction="sum")

    @torch.inference_mode()
    def score(first: int, end: int) -> float:
        rows = range(first, end, model.config.max_position_embeddings)
        return sum(loss(at, min(rows.step, end - at)).item() for at in rows) / (end - first)

    if task == "sample":
        written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        print(tokenizer.decode(written[0], skip_special_tokens=True))
    elif task == "eval":
        print(score(0, count))
    elif task == "tune":  # with no dropout, as ours has none
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        print(score(count, count + ROW))
        for first in range(0, count, ROW):
            (loss(first, ROW) / ROW).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(score(count, count + ROW))
    if out:
        model.save_pretrained(out)
        tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
