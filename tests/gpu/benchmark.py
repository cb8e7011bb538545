"""The GPU check's measurements. It writes a line of JSON for the machine, and one for each row."""

import importlib.metadata
import json
import platform
import sys

import torch

from stepwell._bench import machine, report

MODELS = {"cuda": ["GPT-2", "ResNet-50", "1,000 small"], "cpu": ["1,000 small"]}


def versions():
    yield f"Python {platform.python_version()}"
    for name in ("triton", "numpy", "numba", "pytest"):
        try:
            yield f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"no {name}"


def lines(device, seconds):
    about = f"{machine.describe_machine(device)}, {', '.join(versions())}"
    yield {"machine": about, "device": device.type}
    wanted = [(work, model) for model in MODELS[device.type] for work in ("recipe", "AdamW")]
    for work, model in wanted:
        try:
            yield report.measured(work, model, device, "float32", seconds / len(wanted))._asdict()
        except torch.OutOfMemoryError:
            yield {"work": work, "model": model, "reason": "the device ran out of memory"}


def main(device, seconds, path):
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device. --device cpu is a rehearsal.")
    with open(path, "w") as file:
        for line in lines(torch.device(device), min(float(seconds), 30)):
            print(json.dumps(line), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
