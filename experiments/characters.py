"""Predicts the King James Bible's next character with n-grams, an LSTM and a small GPT.

A twentieth of the rows is held out. It needs Debian's packages bible-kjv and bible-kjv-text.
"""

import argparse
import collections
import math
import time

import optax

import jaxdl
from experiments import kjv
from experiments.benchmarks.timing import machine
from jaxdl import layers as L

LENGTH, TRUNCATE, BATCH_SIZE, WIDTH = 512, 64, 16, 96
PROMPT = "And the king said"


def lstm(characters: int) -> jaxdl.Graph:
    embedding = L.Embedding(characters, 32)
    return jaxdl.Sequential([embedding, L.LayerNorm(), L.LSTM(256), L.Output(characters)])


def gpt(characters: int, width: int = WIDTH) -> jaxdl.Graph:
    def residual(*layers: L.Layer) -> jaxdl.Graph:
        branch = jaxdl.Sequential([L.RMSNorm(), *layers])
        nodes = {"branch": (branch, "x"), "sum": (L.ElementWise("add"), "x", "branch")}
        return jaxdl.Graph(["x"], nodes, ["sum"])

    # With rotary positions and a window, it can go on for any number of characters.
    attention = residual(L.SelfAttention(4, causal=True, rope=10_000, window=TRUNCATE))
    mlp = residual(L.Dense(4 * width, activation="gelu"), L.Dense(width))
    blocks = [attention, mlp] * 2
    return jaxdl.Sequential(
        [L.Embedding(characters, width), *blocks, L.RMSNorm(), L.Output(characters)]
    )


def ngram_bits(train: list[str], held_out: list[str], order: int, characters: int) -> float:
    """Bits per character of n-grams of all orders up to this, interpolated by Witten and Bell."""
    sizes = range(1, order + 1)
    counts = collections.Counter(
        row[i : i + n] for row in train for n in sizes for i in range(len(row) - n + 1)
    )
    totals, kinds = collections.Counter(), collections.Counter()
    for gram, count in counts.items():
        totals[gram[:-1]] += count
        kinds[gram[:-1]] += 1

    def bits(gram: str) -> float:
        p = 1 / characters
        for end in (gram[-n:] for n in range(1, len(gram) + 1)):
            if others := kinds[end[:-1]]:
                p = (counts[end] + others * p) / (totals[end[:-1]] + others)
        return -math.log2(p)

    grams = [row[max(i - order, 0) : i] for row in held_out for i in range(2, len(row) + 1)]
    return sum(map(bits, grams)) / len(grams)


def main(text: str, steps: int) -> dict[str, float]:
    """Each model's bits per character."""
    alphabet = sorted(set(text))
    ids = {character: n for n, character in enumerate(alphabet)}
    train, held_out = kjv.rows([ids[c] for c in text], LENGTH).split(0.95, seed=0)
    print(f"{machine()}. {len(train):,} rows of {LENGTH} train, {len(held_out)} are held out.")

    def spelt(row: list[int]) -> str:
        return "".join(alphabet[n] for n in row)

    texts = [
        [spelt([x[0], *y]) for x, y in zip(part.features, part.labels.tolist(), strict=True)]
        for part in (train, held_out)
    ]
    found = {}
    for order in (3, 5, 7):
        began, name = time.process_time(), f"{order}-grams"
        found[name] = bits = ngram_bits(*texts, order, len(alphabet))
        print(f"{name}: {bits:.3f} bits a character, {time.process_time() - began:.0f} CPU s")

    updates = steps * LENGTH // TRUNCATE  # which is what a schedule counts
    schedule = optax.warmup_cosine_decay_schedule(0, 5e-3, updates // 30, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    for make in (lstm, gpt):
        net, began = make(len(alphabet)), time.process_time()
        result = jaxdl.fit(
            net, optimizer, train, steps=steps, batch_size=BATCH_SIZE, truncate=TRUNCATE
        )
        seconds, model = time.process_time() - began, (net, result.params, result.state)
        bits = jaxdl.evaluate(*model, held_out, batch_size=BATCH_SIZE)["loss"] / math.log(2)
        found[make.__name__] = bits
        prompt = [ids[c] for c in PROMPT]
        (new,) = jaxdl.generate(*model, [prompt], max_new_tokens=160, temperature=0.6)
        print(
            f"{make.__name__}, {net.summary(train[:1]).total_params:,} params: {bits:.3f} bits a "
            f"character, {seconds:.0f} CPU s\n{spelt(prompt + new)!r}"
        )
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=480, help="batches; by default about an epoch")
    main("\n".join(kjv.verses()), parser.parse_args().steps)
