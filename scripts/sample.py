"""Continue a prompt with a trained model, printing each token as it comes."""

__lazy_modules__ = [
    "gpt_speedrun.configs.trained",
    "gpt_speedrun.model.generate",
]

from argparse import ArgumentParser, Namespace
from codecs import iterdecode
from itertools import islice, takewhile

from gpt_speedrun.configs.trained import load
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.model.generate import generate, lay_out_for_decoding
from gpt_speedrun.scripts.export import MODELS


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=MODELS)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="how the document starts")
    parser.add_argument("--tokens", type=int, default=200, metavar="N", help="the most to add (default: 200)")
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="draw from the K likeliest (default: all)")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest that sum to P")
    parser.add_argument("--seed", type=int, default=0, help="of the draws (default: 0)")


def run(args: Namespace) -> None:
    for option in ("tokens", "temperature", "top_k", "seed"):
        if not 0 <= getattr(args, option) < 2**63:
            raise UsageError(
                f"--{option.replace('_', '-')} is {getattr(args, option)}; it must be 0 or more, such as 1"
            )
    if not 0 < args.top_p <= 1:
        raise UsageError(f"--top-p is {args.top_p}; it must be above 0 and at most 1, such as 0.9")

    model, tokenizer, config = load(args.run, command="sample")
    lay_out_for_decoding(model)

    prompt = [tokenizer.end_of_text, *tokenizer.encode(args.prompt)]
    tokens = generate(model, prompt, config.train.windows[-1], args.temperature, args.top_k, args.seed, args.top_p)
    document = takewhile(lambda token: token != tokenizer.end_of_text, islice(tokens, args.tokens))
    print(args.prompt, end="", flush=True)
    for text in iterdecode((tokenizer.decode_bytes([token]) for token in document), "utf-8", "replace"):
        print(text, end="", flush=True)
    print()
