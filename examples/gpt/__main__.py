"""Trains a small GPT with Muon. Kill it at any moment: the same command goes on.

python -m examples.gpt /usr/share/games/fortunes
"""

import argparse
from collections.abc import Sequence

import torch
from torch.utils.data import DataLoader

import stepwell as sw
from examples.gpt import text
from examples.gpt.model import GPT, evaluate, loss


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a folder of text files, such as the fortunes")
    parser.add_argument("--dir", default="runs/gpt", help="the run's folder")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=8e-3)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 8")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lean", action="store_true", help="8-bit state and 24-bit weights")
    args = parser.parse_args(argv)
    if min(args.steps, args.lr, args.width) <= 0 or args.width % 8:
        parser.error("--steps, --lr and --width must be positive, and --width a multiple of 8")
    try:
        training, held_out = (text.pieces(args.folder, split) for split in ("train", "test"))
    except ValueError as error:
        parser.error(str(error))
    test_batches = list(DataLoader(held_out, batch_size=64))

    torch.manual_seed(args.seed)
    model = GPT(args.width).to(torch.bfloat16 if args.lean else torch.float32)
    lean = {"state_dtype": torch.int8, "master_bits": 24} if args.lean else {}
    rate = sw.schedules.warmup_stable_decay(args.lr, args.steps)
    optimizer = sw.optim.Muon(
        sw.optim.muon_groups(model), lr=rate, adjust_lr_fn="match_rms_adamw", clip_norm=1.0, **lean
    )

    with sw.Session(
        args.dir,
        model=model,
        optimizer=optimizer,
        data=DataLoader(training, batch_size=8, shuffle=True),
        accumulate=2,
        max_steps=args.steps,
        save_steps=100,
        hooks=[sw.hooks.Evaluation(lambda _: evaluate(model, test_batches), every_steps=100)],
    ) as session:
        for batch in session:
            mean, count = loss(model, batch)
            # Batches differ in their padding. With its weight, every byte of a step counts alike.
            session.minimize(mean, weight=count)
    print(f"held-out loss: {evaluate(model, test_batches)['loss']:.4f} nats a byte")


if __name__ == "__main__":
    main()
