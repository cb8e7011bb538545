"""A program that fine-tunes a SavedModel with a frozen layer, which the first release trained too.

That release stored two of its steps in `ARCHIVE`. Never record it again.
"""

from pathlib import Path

import torch

import stepwell as sw

ARCHIVE = Path(__file__).with_name("saved-model-run-version-1.tar.xz")
OPTIMIZERS = {
    "stepwell": lambda model: sw.optim.AdamW(model.named_parameters(), ema_decay=0.9),
    "torch": lambda model: torch.optim.Adam(model.parameters()),
}


def train(saved_model, folder, steps):
    model = sw.graph.import_run(saved_model).module("serving_default_x", "StatefulPartitionedCall")
    optimizer = OPTIMIZERS[Path(folder).name](model.train())
    data = list(torch.linspace(-1, 1, 4 * 3 * 72).view(4, 3, 6, 6, 2))
    with sw.Session(
        folder, model=model, optimizer=optimizer, data=data, max_steps=steps
    ) as session:
        for x in session:
            session.minimize(model(x).square().mean())
    return model, optimizer
