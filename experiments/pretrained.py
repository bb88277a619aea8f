"""Five published checkpoints in jaxdl and in transformers: their outputs, and their greedy text.

It needs `pip install transformers torch`, and downloads 1.2 GB from huggingface.co.
"""

import argparse
import time

import jax
import numpy as np
import torch
import transformers

import jaxdl
from experiments.benchmarks.timing import machine, print_table

NAMES = (
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
)
TEXTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there"]
NEW_TOKENS = 32
TOLERANCE = 1e-3


def output_gap(name: str, ours: jaxdl.Model, theirs: transformers.PreTrainedModel) -> float:
    """The largest difference, on a padded batch of two texts or on two images of noise."""
    if ours.net.inputs == ("pixel_values",):
        inputs, real = np.random.default_rng(0).uniform(-1, 1, (2, 224, 224, 3)).astype("f"), None
        given = {"pixel_values": inputs.transpose(0, 3, 1, 2)}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        given = tokenizer(TEXTS, padding=True, return_tensors="np")
        inputs, real = {key: given[key] for key in ours.net.inputs}, given["attention_mask"] == 1
    masks = None if real is None else {"input_ids": real}
    found, _ = jax.jit(ours.net.apply)(ours.params, ours.state, inputs, masks=masks)
    expected = theirs(**{key: torch.tensor(array) for key, array in given.items()})[0].numpy()
    return float(abs(np.asarray(found) - expected)[real].max())


def same_text(name: str, ours: jaxdl.Model, theirs: transformers.PreTrainedModel) -> bool:
    """Ours decodes the prompts as one batch, and theirs each alone."""
    prompts = transformers.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
    found = jaxdl.generate(ours.net, ours.params, ours.state, prompts, max_new_tokens=NEW_TOKENS)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    expected = (theirs.generate(torch.tensor([ids]), **options)[0, len(ids) :] for ids in prompts)
    return all(list(a) == b.tolist() for a, b in zip(found, expected, strict=True))


def compare(name: str) -> tuple[list[str], bool]:
    (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
    theirs = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    began = time.process_time()
    ours = jaxdl.from_pretrained(name)
    seconds = time.process_time() - began
    count = sum(leaf.size for leaf in jax.tree.leaves(ours.params))
    gap = output_gap(name, ours, theirs)
    same = same_text(name, ours, theirs) if theirs.can_generate() else None
    text = {True: "identical", False: "DIFFERENT", None: ""}[same]
    row = [name, f"{count:,}", f"{seconds:.1f} s", f"{gap:.1e}", text]
    return row, gap < TOLERANCE and same is not False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="on the hub, or folders")
    names = parser.parse_args().names
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        rows, passed = zip(*map(compare, names), strict=True)
    print(f"{machine()}, transformers {transformers.__version__}, float32.")
    print_table(["Checkpoint", "Params", "CPU time to load", "Largest gap", "Greedy text"], rows)
    if not all(passed):
        raise SystemExit(f"Outputs must be within {TOLERANCE}, and the text identical.")


if __name__ == "__main__":
    main()
