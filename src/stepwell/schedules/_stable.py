"""The rate that holds steady between a warm-up and a final decay."""

from stepwell._arguments import integer
from stepwell.schedules._numbers import exact, written
from stepwell.schedules._schedule import Schedule


def warmup_stable_decay(
    lr: float,
    steps: int,
    *,
    warmup_fraction: float = 0.05,
    decay_fraction: float = 0.2,
    alpha: float = 0.0,
) -> Schedule:
    """Rise in a line from 0 to `lr`, stay there, and fall in a line at the end of the run.

    This is the usual schedule for language models.

    Args:
        lr: The rate between the warm-up and the decay.
        steps: The length of the run. From this step on, the rate is `alpha * lr`.
        warmup_fraction: The share of `steps` that the rise takes.
        decay_fraction: The share of `steps` that the fall takes.
        alpha: The last rate, as a fraction of `lr`.

    Raises:
        ValueError: If a number is negative, or the two fractions add up to more than 1.

    Example:
        >>> rate = sw.schedules.warmup_stable_decay(0.01, 1000)
        >>> rate(25), rate(500), rate(900)
        (0.005, 0.01, 0.005)
    """
    rise = written("warmup_fraction", warmup_fraction, at_least=0, at_most=1)
    fall = written("decay_fraction", decay_fraction, at_least=0, at_most=1)
    if exact(rise) + exact(fall) > 1:
        raise ValueError(
            f"warmup_fraction and decay_fraction must add up to at most 1, got {rise} and {fall}"
        )
    return Schedule(
        _warmup_stable_decay,
        lr=written("lr", lr, at_least=0),
        steps=integer("steps", steps, at_least=1),
        warmup_fraction=rise,
        decay_fraction=fall,
        alpha=written("alpha", alpha, at_least=0),
    )


def _warmup_stable_decay(
    step: float, lr: float, steps: int, warmup_fraction: float, decay_fraction: float, alpha: float
) -> float:
    rise, fall = warmup_fraction * steps, decay_fraction * steps
    if step >= steps:
        return lr * alpha
    if step < rise:
        return lr * (step / rise)
    if steps - step < fall:
        return lr * (alpha + (1 - alpha) * (steps - step) / fall)
    return lr
