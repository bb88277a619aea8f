"""A tiny GPT-2 checkpoint, written and computed with NumPy alone."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.helpers import normal

WIDTH, VOCABULARY = 8, 12
CONFIG = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    **{"n_embd": WIDTH, "n_head": 2, "n_layer": 1, "n_positions": 10, "vocab_size": VOCABULARY},
}
_MODULES = {
    **dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), (WIDTH,)),
    "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
    "h.0.attn.c_proj": (WIDTH, WIDTH),
    "h.0.mlp.c_fc": (WIDTH, 4 * WIDTH),
    "h.0.mlp.c_proj": (4 * WIDTH, WIDTH),
}
_SHAPES = {
    "wte.weight": (VOCABULARY, WIDTH),
    "wpe.weight": (10, WIDTH),
    **{f"{module}.weight": shape for module, shape in _MODULES.items()},
    **{f"{module}.bias": shape[-1:] for module, shape in _MODULES.items()},
}
TENSORS = {name: 0.5 * normal(*shape, seed=n) for n, (name, shape) in enumerate(_SHAPES.items())}


def write(folder, tensors=TENSORS, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return folder


def logits(ids):
    def dense(module, x):
        return x @ TENSORS[f"{module}.weight"] + TENSORS[f"{module}.bias"]

    def norm(module, x):
        z = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return z * TENSORS[f"{module}.weight"][None] + TENSORS[f"{module}.bias"]

    x = TENSORS["wte.weight"][ids] + TENSORS["wpe.weight"][: len(ids)]
    q, k, v = (
        dense("h.0.attn.c_attn", norm("h.0.ln_1", x)).reshape(-1, 3, 2, 4).transpose(1, 2, 0, 3)
    )
    weights = np.tril(np.exp(q @ k.mT / 2))
    mixed = (weights / weights.sum(-1, keepdims=True)) @ v
    x = x + dense("h.0.attn.c_proj", np.concatenate(mixed, axis=-1))
    h = dense("h.0.mlp.c_fc", norm("h.0.ln_2", x))
    h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
    return norm("ln_f", x + dense("h.0.mlp.c_proj", h)) @ TENSORS["wte.weight"].T
