"""Fine-tunes distilgpt2 with LoRA on the King James Bible (public domain).

It trains on Genesis to Deuteronomy and is scored on Joshua, which it does not see. It needs
`pip install huggingface_hub tokenizers`, and Debian's packages bible-kjv and bible-kjv-text.
"""

import argparse
import dataclasses
import math

import optax
from tokenizers import Tokenizer

import jaxdl
from experiments import kjv
from experiments.benchmarks.timing import machine

NAME = "distilbert/distilgpt2"
LENGTH, BATCH_SIZE, HELD_OUT_ROWS = 128, 4, 24
PROMPT = "And the king said"


def passages(tokenizer: Tokenizer, verses: str) -> jaxdl.MultiDataSet:
    """Rows of ids, each labelled with the ids that follow."""
    return kjv.rows(tokenizer.encode(" ".join(kjv.verses(verses))).ids, LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    tokenizer = Tokenizer.from_pretrained(NAME)
    train = passages(tokenizer, "Gen1:1-Deut34:12")
    held_out = passages(tokenizer, "Josh1:1-Josh24:33")
    held_out = held_out[:: len(held_out) // HELD_OUT_ROWS][:HELD_OUT_ROWS]

    def report(when: str, model: jaxdl.Model) -> float:
        variables = model.net, model.params, model.state
        perplexity = math.exp(jaxdl.evaluate(*variables, held_out, batch_size=BATCH_SIZE)["loss"])
        prompt = tokenizer.encode(PROMPT).ids
        (new,) = jaxdl.generate(*variables, [prompt], max_new_tokens=24, temperature=0.7)
        print(f"{when}: held-out perplexity {perplexity:.1f}. {tokenizer.decode(prompt + new)!r}")
        return perplexity

    model = jaxdl.from_pretrained(NAME)
    tuned = model.lora("*/attention", "*/mlp", rank=8)
    summary = tuned.net.summary(train[:1])
    print(f"{machine()}. {summary.trainable_params:,} of {summary.total_params:,} params train.")
    print(f"{steps} steps of {BATCH_SIZE} x {LENGTH} tokens; {HELD_OUT_ROWS} rows are held out.")
    before = report("Before", model)
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, steps))
    options = {"params": tuned.params, "state": tuned.state, "batch_size": BATCH_SIZE}
    result = jaxdl.fit(tuned.net, optimizer, train, steps=steps, **options)
    after = report("Merged", dataclasses.replace(tuned, params=result.params).merge_lora())
    if not after < before:
        raise SystemExit("The perplexity did not fall.")


if __name__ == "__main__":
    main()
