"""Tokens a second of greedy decoding, against transformers on PyTorch. The prompt's time counts.

It needs `pip install transformers torch`, and downloads the model from huggingface.co.
"""

import argparse
from collections.abc import Iterator

import jax
import numpy as np
import torch
import transformers

import jaxdl
from experiments.benchmarks import torch_setup
from experiments.benchmarks.options import count
from experiments.benchmarks.timing import Timing, machine, print_table, race


def measure(
    ours: jaxdl.Model,
    theirs: transformers.PreTrainedModel,
    prompts: np.ndarray,
    new: int,
    rounds: int,
) -> dict[str, Timing]:
    given, texts = torch.tensor(prompts, device=theirs.device), {}
    options = {"attention_mask": torch.ones_like(given), "do_sample": False, "eos_token_id": None}

    def with_jaxdl() -> None:
        found = jaxdl.generate(
            ours.net, ours.params, ours.state, prompts.tolist(), max_new_tokens=new
        )
        texts["jaxdl"] = found

    def with_transformers() -> None:
        with torch.inference_mode():
            found = theirs.generate(given, max_new_tokens=new, **options)
        texts["transformers"] = found[:, prompts.shape[1] :].tolist()

    timings = race({"jaxdl": with_jaxdl, "transformers": with_transformers}, rounds=rounds)
    if not np.array_equal(*texts.values()):
        raise SystemExit("The two decoded different tokens, so their times do not compare.")
    return timings


def rows(args: argparse.Namespace) -> Iterator[list[object]]:
    ours = jaxdl.from_pretrained(args.model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    theirs.to(torch_setup.prepare(jax.default_backend()))
    for batch in args.batch:
        prompts = np.random.default_rng(0).integers(
            0, theirs.config.vocab_size, (batch, args.prompt)
        )
        mine, rival = measure(ours, theirs, prompts, args.new, args.rounds).values()
        rates = (f"{batch * args.new / timing.median:.1f}" for timing in (mine, rival))
        yield [
            batch,
            *rates,
            f"{mine.speedup_over(rival):.2f}x",
            mine,
            rival,
            f"{mine.compile:.1f} s",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--batch", type=count, nargs="+", default=[1, 8])
    parser.add_argument("--prompt", type=count, default=16, help="tokens in each prompt")
    parser.add_argument("--new", type=count, default=64, help="tokens to add to each")
    parser.add_argument("--rounds", type=count, default=7, help="turns for each rival")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(
        f"{machine()}, PyTorch {torch.__version__}, transformers {transformers.__version__}. "
        f"{args.model} in float32, {args.prompt} + {args.new} tokens. Interleaved medians."
    )
    rates = ["jaxdl, tokens/s", "transformers, tokens/s", "Speed-up"]
    print_table(["Batch", *rates, "jaxdl, a call", "transformers, a call", "Compiling"], rows(args))


if __name__ == "__main__":
    main()
