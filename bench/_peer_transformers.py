"""What a user of `transformers` would write in place of `sample --temperature 0` and `eval --text`.

python _peer_transformers.py MODEL sample PROMPT TOKENS
python _peer_transformers.py MODEL eval FILE TOKENS
"""

import sys
from pathlib import Path
from typing import Any


def main(name: str, task: str, text: str, count: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, tokenizer = model.to(device), AutoTokenizer.from_pretrained(name)
    text = text if task == "sample" else Path(text).read_text(encoding="utf-8")
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text, add_special_tokens=False)]], device=device)
    if task == "sample":
        written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        print(tokenizer.decode(written[0], skip_special_tokens=True))
        return
    total, context = 0.0, model.config.max_position_embeddings
    with torch.inference_mode():
        for x, y in zip(ids[:, :count].split(context, 1), ids[0, 1 : count + 1].split(context), strict=True):
            total += torch.nn.functional.cross_entropy(model(x, use_cache=False).logits[0], y, reduction="sum").item()
    print(total / count)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
