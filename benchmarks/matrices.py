"""One step of Muon and of Adafactor, against torch's."""

import torch

import stepwell as sw
from benchmarks.harness import Table, duration, interleave, ratio_and_range
from benchmarks.shapes import MODELS, parameters


def transformer(width: int, layers: int) -> list[tuple[int, int]]:
    """Each layer's attention and MLP matrices."""
    return layers * [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]


ROWS = {
    "Muon, 48 matrices of width 64": ("Muon", transformer(64, 12)),
    "Muon, 48 matrices of width 128": ("Muon", transformer(128, 12)),
    "Muon, 8 matrices of width 512": ("Muon", transformer(512, 2)),
    "Muon, 4 matrices of width 1,024": ("Muon", transformer(1024, 1)),
    "Muon, 4 of 1,024 x 1,024": ("Muon", 4 * [(1024, 1024)]),
    "Adafactor, 8 matrices of width 1,024": ("Adafactor", transformer(1024, 2)),
    "Adafactor, ResNet-50": ("Adafactor", MODELS["ResNet-50"]),
    "Adafactor, 1,000 small": ("Adafactor", MODELS["1,000 small"]),
}


def main(only: str, device: torch.device) -> None:
    table = Table(
        "One step on float32 weights: stepwell's time, and how many times as fast it is as torch.",
        {"Work": 36, "stepwell": 9, "torch": 20},
    )
    for label, (name, shapes) in ROWS.items():
        if only in label:
            contenders = {
                library: getattr(module, name)(parameters(shapes, device)).step
                for library, module in {"stepwell": sw.optim, "torch": torch.optim}.items()
            }
            times = interleave(contenders, rounds=7, device=device)
            speedup = ratio_and_range(times, "torch", "stepwell")
            table.row(label, duration(times["stepwell"]), speedup)
