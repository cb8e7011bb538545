"""What 8-bit state and 24-bit weights cost in held-out loss and accuracy, over three seeds.

It reads Debian's fortunes and dataset-fashion-mnist, under $STEPWELL_DATA or else /usr/share.
"""

import os
import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from benchmarks.harness import Table
from examples import fashion
from examples.fashion_cnn.model import build
from examples.gpt import text
from examples.gpt.model import GPT, evaluate, loss

SEEDS = range(3)
GPT_STEPS, FASHION_STEPS = 600, 2000
DATA = Path(os.environ.get("STEPWELL_DATA", "/usr/share"))
FORTUNES, FASHION = DATA / "games/fortunes", DATA / "datasets/fashion-mnist"
_pieces = cache(text.pieces)


def made_lean(model: nn.Module) -> dict[str, Any]:
    """Put the model in bfloat16, with float32 results, and return the optimizer's options."""
    model.bfloat16().register_forward_hook(lambda _, __, result: result.float())
    return {"state_dtype": torch.int8, "master_bits": 24}


def gpt_loss(rule: str, seed: int, is_lean: bool) -> float:
    training, held_out = (_pieces(str(FORTUNES), split) for split in ("train", "test"))
    torch.manual_seed(seed)
    model = GPT()
    options = {"clip_norm": 1.0, **(made_lean(model) if is_lean else {})}
    rate = sw.schedules.warmup_stable_decay(8e-3, GPT_STEPS)
    if rule == "Muon":
        groups = sw.optim.muon_groups(model)
        optimizer = sw.optim.Muon(groups, rate, adjust_lr_fn="match_rms_adamw", **options)
    else:
        optimizer = sw.optim.AdamW(model.parameters(), rate, weight_decay=0.1, **options)
    batches = DataLoader(training, batch_size=16, shuffle=True)
    for _, batch in zip(range(GPT_STEPS), batches, strict=False):
        loss(model, batch)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    return evaluate(model, list(DataLoader(held_out, batch_size=64)))["loss"]


def fashion_accuracy(seed: int, is_lean: bool) -> float:
    images, labels, test_images, test_labels = fashion.load(FASHION)
    torch.manual_seed(seed)
    model = build()
    order = torch.cat([torch.randperm(len(images)) for _ in range(5)]).split(128)
    options = made_lean(model) if is_lean else {}
    dtype = next(model.parameters()).dtype
    rate = sw.schedules.warmup(sw.schedules.cosine_decay(3e-3, FASHION_STEPS - 200), 200)
    optimizer = sw.optim.AdamW(
        model.parameters(), rate, weight_decay=0.05, ema_decay=0.99, **options
    )
    for rows in order[:FASHION_STEPS]:
        F.cross_entropy(model(images[rows].to(dtype)), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with optimizer.averaged(), torch.no_grad():
        scores = torch.cat([model.eval()(each) for each in test_images.to(dtype).split(250)])
    return 100 * float((scores.argmax(1) == test_labels).float().mean())


ROWS: dict[str, tuple[Path, Callable[[int, bool], float], int]] = {
    "GPT, Muon, held-out loss": (FORTUNES, partial(gpt_loss, "Muon"), 4),
    "Fashion-MNIST, AdamW, accuracy": (FASHION, fashion_accuracy, 2),
    "GPT, AdamW, held-out loss": (FORTUNES, partial(gpt_loss, "AdamW"), 4),
}


def main(only: str) -> None:
    table = Table(
        "Training in float32, and in bfloat16 with 8-bit state and 24-bit weights: each seed's "
        "result, and the difference of the means.",
        {"Run": max(map(len, ROWS)), "float32": 22, "lean": 22, "Difference": 0},
    )
    for name, (folder, run, digits) in ROWS.items():
        if only in name and not folder.is_dir():
            table.row(name, f"needs {folder}", "-", "-")
        elif only in name:
            results = [[run(seed, is_lean) for seed in SEEDS] for is_lean in (False, True)]
            cells = (", ".join(f"{each:.{digits}f}" for each in seeds) for seeds in results)
            full, lean = map(statistics.mean, results)
            table.row(name, *cells, f"{lean - full:+.{digits}f}")
