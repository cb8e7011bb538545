"""Whether a device's random generator exists yet, since asking for its state would make it."""

import torch


def has_mps_generator() -> bool:
    """torch makes this generator when it is first seeded or asked for, as `manual_seed` does."""
    return getattr(torch.mps, "_default_mps_generator", None) is not None
