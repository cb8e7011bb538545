"""Bytes for each weight, and what the options that save them do to the time of a step.

`--only` takes "bytes", "step" or "iteration". The peers come from
`pip install --no-deps bitsandbytes torchao`.
"""

import contextlib
import copy
import gc
import importlib.util
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stepwell as sw
from benchmarks.harness import Table, duration, interleave, ratio_and_range
from benchmarks.shapes import MODELS, parameters
from examples.gpt.model import GPT, loss

EIGHT = {"state_dtype": torch.int8}
LEAN = {**EIGHT, "master_bits": 24}


class Setup(NamedTuple):
    make: Callable[[nn.Module], Any]
    dtype: torch.dtype = torch.bfloat16
    in_backward: bool = False


def _adamw(**options: Any) -> Callable[[nn.Module], Any]:
    return lambda model: sw.optim.AdamW(model.parameters(), **options)


def _muon(model: nn.Module) -> Any:
    return sw.optim.Muon(sw.optim.muon_groups(model), **LEAN)


SETUPS = {
    "torch's AdamW, float32": Setup(
        lambda model: torch.optim.AdamW(model.parameters(), fused=True), torch.float32
    ),
    "AdamW, 8-bit state, float32 weights": Setup(_adamw(**EIGHT), torch.float32),
    "AdamW, 8-bit state, 24-bit weights": Setup(_adamw(**LEAN)),
    "The same, in backward": Setup(_adamw(**LEAN), in_backward=True),
    "Muon, 8-bit state, 24-bit weights, in backward": Setup(_muon, in_backward=True),
}


def _gpt(dtype: torch.dtype, width: int, layers: int) -> nn.Module:
    torch.set_default_dtype(dtype)  # so that no float32 model ever exists
    try:
        return GPT(width, layers, heads=8)
    finally:
        torch.set_default_dtype(torch.float32)


def _text(rows: int) -> list[Tensor]:
    return list(torch.randint(256, (2, rows, 64)))


def _live_bytes(model: nn.Module) -> int:
    """Of every tensor that Python can reach, and of the gradients."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    tensors += [param.grad for param in model.parameters() if param.grad is not None]
    storages = (each.untyped_storage() for each in tensors)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


@contextlib.contextmanager
def _peak(into: list[float], above: int | None = None) -> Iterator[None]:
    """Append the process's peak within the block, less `above` or what it had at the start."""
    Path("/proc/self/clear_refs").write_text("5")
    above = _resident("VmRSS") if above is None else above
    yield
    into.append(_resident("VmHWM") - above)


def _train(setup: Setup, model: nn.Module, found: list[float]) -> Any:
    optimizer = setup.make(model)
    if setup.in_backward:
        optimizer.step_in_backward()
    for step in range(3):
        loss(model, _text(1))[0].backward()
        found += [_live_bytes(model)] if step == 2 else []
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def _bytes_for_each_weight(name: str) -> list[float]:
    """Live after backward; the peak in training; and the extra peaks of saving and of resuming."""
    setup = SETUPS[name]
    _train(setup, _gpt(setup.dtype, 512, 1), [])  # loads the libraries, and compiles the kernels
    gc.collect()
    found: list[float] = []
    with _peak(found):
        optimizer = _train(setup, model := _gpt(setup.dtype, 512, 32), found)
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = dict(
            model=model, optimizer=optimizer, progress=False, summaries=False
        )
        with _peak(found), sw.Session(folder, **quiet) as session:
            session.save()
        del session
        gc.collect()
        with _peak(found), sw.Session(folder, **quiet):
            pass
    weights = sum(param.numel() for param in model.parameters())
    return [each / weights for each in found]


def _bytes(only: str) -> None:
    table = Table(
        "Bytes for each weight of a GPT with 32 layers and 101M weights, on 64 tokens: all live "
        "tensors after backward,\nthe growth of the process at its peak in training, and the "
        "further growth while a session saves or resumes.",
        {"Setup": max(map(len, SETUPS)), "Live": 5, "Peak": 5, "Saving": 6, "Resuming": 8},
    )
    for name in SETUPS:
        if only in f"bytes, {name}":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(_bytes_for_each_weight, name).result()
            table.row(name, *(f"{each:.2f}" for each in found))


def _steps(only: str) -> None:
    peers = ("bitsandbytes", "torchao")
    os.environ["HF_HUB_OFFLINE"] = "1"  # or importing bitsandbytes may fetch a 4-bit kernel
    table = Table(
        "An AdamW step with 8-bit state: its time over that of torch's fused float32 step, with "
        "the range of the rounds.\nA peer that is not installed has a dash.",
        {"Model": 14, "torch": 9} | dict.fromkeys(("stepwell", "with 24-bit weights", *peers), 21),
    )
    # torchao compiles for each shape, which takes minutes on a real model.
    models = {"28 matrices": 28 * [(1024, 1024)]} | {n: MODELS[n] for n in ("ResNet-50", "GPT-2")}
    for name, shapes in models.items():
        if only not in f"step, {name}":
            continue
        params = parameters(shapes)
        halves = [param.detach().bfloat16() for param in params]
        for half, param in zip(halves, params, strict=True):
            half.grad = param.grad.bfloat16()
        steps = {
            "torch": torch.optim.AdamW(params, fused=True).step,
            "stepwell": sw.optim.AdamW(params, **EIGHT).step,
            "24": sw.optim.AdamW(halves, **LEAN).step,
        }
        times = interleave(steps, rounds=15, seconds=0.1)
        ratios = [ratio_and_range(times, each, "torch") for each in ("stepwell", "24")]
        for peer in peers:
            if len(set(shapes)) > 1 or importlib.util.find_spec(peer) is None:
                ratios.append("-")
                continue
            theirs = importlib.import_module(f"{peer}.optim").AdamW8bit(params).step
            pair = interleave({"torch": steps["torch"], peer: theirs}, rounds=5)
            ratios.append(ratio_and_range(pair, peer, "torch"))
        table.row(name, duration(times["torch"]), *ratios)


def _iterations(only: str) -> None:
    table = Table(
        "A whole iteration with AdamW: its time when stepping in backward, over that with an "
        "ordinary step.",
        {"Model": 38, "Ordinary": 9, "In backward": 19},
    )
    rows = {
        "GPT, 25M weights, 256 tokens, lean": (torch.bfloat16, 512, 8, 4),
        "GPT, 25M weights, 64 tokens, float32": (torch.float32, 512, 8, 1),
        "GPT, 0.5M weights, 1,024 tokens, lean": (torch.bfloat16, 128, 2, 16),
    }
    for name, (dtype, width, layers, count) in rows.items():
        if only not in f"iteration, {name}":
            continue
        model, batch, iterations = _gpt(dtype, width, layers), _text(count), {}
        for in_backward in (False, True):
            own = copy.deepcopy(model)
            optimizer = sw.optim.AdamW(own.parameters(), 1e-5, **LEAN if "lean" in name else {})
            optimizer.step_in_backward(in_backward)

            def iterate(own=own, optimizer=optimizer, batch=batch) -> None:
                loss(own, batch)[0].backward()
                optimizer.step()
                optimizer.zero_grad()

            iterations[str(in_backward)] = iterate
        times = interleave(iterations, rounds=15, seconds=0.2)
        table.row(name, duration(times["False"]), ratio_and_range(times, "True", "False"))


def main(only: str) -> None:
    tables = {"bytes": _bytes, "step": _steps, "iteration": _iterations}
    if not Path("/proc/self/clear_refs").exists():  # Linux's way to find a peak
        del tables["bytes"]
    part = only.partition(",")[0]
    for table in [tables[part]] if part in tables else tables.values():
        table(only)
