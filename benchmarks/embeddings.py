"""A whole step on embedding tables with Adagrad: the look-up, the backward pass and the update.

FBGEMM, which fuses the update into its backward pass, takes part where it is installed.
"""

import functools
import importlib.util
import itertools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

import stepwell as sw
from benchmarks.harness import Table, duration, interleave, ratio_and_range

TABLES, ROWS, WIDTH = 8, 500_000, 32
BAGS, IDS_IN_A_BAG, BATCHES = 2048, 10, 4


def draw(distribution: str) -> Tensor:
    """Ids by batch, table, bag and place in the bag."""
    shape, generator = (BATCHES, TABLES, BAGS, IDS_IN_A_BAG), torch.Generator().manual_seed(0)
    if distribution == "uniform":
        return torch.randint(ROWS, shape, generator=generator)
    ranks = (ROWS ** torch.rand(shape, generator=generator, dtype=torch.float64)).long()
    return ranks * 2654435761 % ROWS  # scattered over the table, as hashing would


def torch_step(
    make: Callable[..., torch.optim.Optimizer] | None, ids: Tensor
) -> Callable[[], None]:
    """Without `make`, only the look-up and the backward pass, which no optimizer can shorten."""
    tables = nn.ModuleList(
        nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True) for _ in range(TABLES)
    )
    update = make(tables.parameters()).step if make else lambda: None
    batches = itertools.cycle(ids)
    upstream = torch.randn(BAGS, TABLES * WIDTH)

    def step() -> None:
        pooled = [table(bags) for table, bags in zip(tables, next(batches), strict=True)]
        torch.cat(pooled, 1).backward(upstream)
        update()
        tables.zero_grad()

    return step


def fbgemm_step(ids: Tensor, *, row_wise: bool) -> Callable[[], None]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
        TABLES * [(ROWS, WIDTH, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD if row_wise else EmbOptimType.EXACT_ADAGRAD,
        learning_rate=0.01,
    )
    batches, upstream = itertools.cycle(ids.flatten(1)), torch.randn(BAGS, TABLES * WIDTH)
    offsets = torch.arange(TABLES * BAGS + 1) * IDS_IN_A_BAG
    return lambda: tables(next(batches), offsets).backward(upstream)


def main(only: str) -> None:
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    table = Table(
        f"{TABLES} tables of {ROWS:,} x {WIDTH}, with {TABLES * BAGS * IDS_IN_A_BAG:,} ids a step: "
        "stepwell's time, and how many times as fast it is.",
        {"Adagrad": 12, "Ids": 7, "stepwell": 9, "No update": 9, "FBGEMM": 20, "torch": 20},
    )
    for row_wise, distribution in itertools.product([True, False], ["uniform", "Zipf"]):
        label, ids = "row-wise" if row_wise else "element-wise", draw(distribution)
        if only not in f"{label} {distribution}":
            continue
        ours = functools.partial(sw.optim.Adagrad, row_wise=row_wise)
        contenders = {"stepwell": torch_step(ours, ids), "no update": torch_step(None, ids)}
        if importlib.util.find_spec("fbgemm_gpu"):
            contenders["FBGEMM"] = fbgemm_step(ids, row_wise=row_wise)
        if not row_wise:
            contenders["torch"] = torch_step(torch.optim.Adagrad, ids)
        times = interleave(contenders)
        ratios = [ratio_and_range(times, peer, "stepwell") for peer in ("FBGEMM", "torch")]
        durations = [duration(times[name]) for name in ("stepwell", "no update")]
        table.row(label, distribution, *durations, *ratios)
