"""Rates that follow a cosine wave."""

import hashlib
import math
import statistics
from fractions import Fraction

from stepwell._arguments import integer
from stepwell.schedules._numbers import exact, written
from stepwell.schedules._schedule import Schedule


def cosine_decay(lr: float, decay_steps: float, alpha: float = 0.0) -> Schedule:
    """Fall from `lr` to `alpha * lr` along half a cosine wave, and stay there.

    Args:
        lr: The rate at step 0.
        decay_steps: The length of the fall.
        alpha: The last rate, as a fraction of `lr`.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.cosine_decay(0.5, 100)
        >>> rate(0), rate(50), rate(100)
        (0.5, 0.25, 0.0)
    """
    return Schedule(
        _cosine_decay,
        lr=written("lr", lr, at_least=0),
        decay_steps=written("decay_steps", decay_steps, above=0),
        alpha=written("alpha", alpha, at_least=0),
    )


def _cosine_decay(step: float, lr: float, decay_steps: float, alpha: float) -> float:
    return lr * ((1 - alpha) * _wave(min(step / decay_steps, 1)) + alpha)


def cosine_decay_restarts(
    lr: float, first_decay_steps: float, t_mul: float = 2.0, m_mul: float = 1.0, alpha: float = 0.0
) -> Schedule:
    """Cosine decays in a row, each of which starts high again.

    It is by Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts" (2017).

    Args:
        lr: The rate at step 0.
        first_decay_steps: The length of the first period.
        t_mul: Each period is this many times as long as the one before.
        m_mul: Each period is this many times as high as the one before.
        alpha: The lowest rate, as a fraction of `lr`.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.cosine_decay_restarts(0.5, 100)
        >>> rate(0), rate(50), rate(100), rate(300)
        (0.5, 0.25, 0.5, 0.5)
    """
    return Schedule(
        _cosine_decay_restarts,
        lr=written("lr", lr, at_least=0),
        first_decay_steps=written("first_decay_steps", first_decay_steps, above=0),
        t_mul=written("t_mul", t_mul, above=0),
        m_mul=written("m_mul", m_mul, at_least=0),
        alpha=written("alpha", alpha, at_least=0),
    )


def _cosine_decay_restarts(
    step: float, lr: float, first_decay_steps: float, t_mul: float, m_mul: float, alpha: float
) -> float:
    restarts, done = _place(exact(step) / exact(first_decay_steps), exact(t_mul))
    return lr * ((1 - alpha) * math.pow(m_mul, restarts) * _wave(done) + alpha)


def _place(time: Fraction, ratio: Fraction) -> tuple[int, float]:
    """Among periods of length 1, ratio, ratio**2, ...: how many are over, and how much of one."""
    if ratio == 1:
        return math.floor(time), float(time % 1)
    growth = 1 + time * (ratio - 1)  # ratio**n at the start of period n
    if growth <= 0:  # shrinking periods have a finite sum, and it is past
        return 0, 1.0
    position = _log(growth) / _log(ratio)
    over, nearest = math.floor(position), round(position)
    if math.isclose(position, nearest, rel_tol=1e-12):  # too close for logarithms to decide
        start = (ratio**nearest - 1) / (ratio - 1)
        over = nearest if time >= start else nearest - 1
    return over, math.expm1((position - over) * _log(ratio)) / float(ratio - 1)


def _log(value: Fraction) -> float:
    return math.log1p(value - 1) if value > 0.5 else math.log(value)


def linear_cosine_decay(
    lr: float, decay_steps: float, num_periods: float = 0.5, alpha: float = 0.0, beta: float = 0.001
) -> Schedule:
    """A falling line times a cosine wave.

    It is by Bello et al., "Neural Optimizer Search with Reinforcement Learning" (2017).

    Args:
        lr: The scale of the rate.
        decay_steps: The length of the fall, after which the rate stays.
        num_periods: How many whole waves fit into it.
        alpha: Added to the line, which falls from 1 to 0.
        beta: Added to the product, so that the rate ends above zero.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.linear_cosine_decay(1.0, 100, beta=0)
        >>> rate(0), rate(50)
        (1.0, 0.25)
    """
    return Schedule(
        _linear_cosine_decay,
        lr=written("lr", lr, at_least=0),
        decay_steps=written("decay_steps", decay_steps, above=0),
        num_periods=written("num_periods", num_periods, at_least=0),
        alpha=written("alpha", alpha, at_least=0),
        beta=written("beta", beta, at_least=0),
    )


def _linear_cosine_decay(
    step: float, lr: float, decay_steps: float, num_periods: float, alpha: float, beta: float
) -> float:
    done = min(step / decay_steps, 1)
    return lr * ((alpha + (1 - done)) * _wave(2 * num_periods * done) + beta)


def noisy_linear_cosine_decay(
    lr: float,
    decay_steps: float,
    initial_variance: float = 1.0,
    variance_decay: float = 0.55,
    num_periods: float = 0.5,
    alpha: float = 0.0,
    beta: float = 0.001,
    *,
    seed: int = 0,
) -> Schedule:
    """`linear_cosine_decay` with fading normal noise on its line, cut off at a rate of 0.

    Args:
        lr: The scale of the rate.
        decay_steps: The length of the fall.
        initial_variance: The noise's variance at step 0.
        variance_decay: At step t, the variance is divided by (1 + t) to this power.
        num_periods: How many whole waves fit into the fall.
        alpha: Added to the line, which falls from 1 to 0.
        beta: Added to the product of line and wave.
        seed: The noise depends only on this and the step, so all ranks and resumed runs see the
            same rates.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.noisy_linear_cosine_decay(0.1, 1000, seed=3)
    """
    return Schedule(
        _noisy_linear_cosine_decay,
        lr=written("lr", lr, at_least=0),
        decay_steps=written("decay_steps", decay_steps, above=0),
        initial_variance=written("initial_variance", initial_variance, at_least=0),
        variance_decay=written("variance_decay", variance_decay, at_least=0),
        num_periods=written("num_periods", num_periods, at_least=0),
        alpha=written("alpha", alpha, at_least=0),
        beta=written("beta", beta, at_least=0),
        seed=integer("seed", seed),
    )


def _noisy_linear_cosine_decay(
    step: float,
    lr: float,
    decay_steps: float,
    initial_variance: float,
    variance_decay: float,
    num_periods: float,
    alpha: float,
    beta: float,
    seed: int,
) -> float:
    variance = initial_variance * math.pow(1 + min(step, decay_steps), -variance_decay)
    noise = math.sqrt(variance) * _unit_normal(seed, step)
    return max(_linear_cosine_decay(step, lr, decay_steps, num_periods, alpha + noise, beta), 0)


def _unit_normal(seed: int, step: float) -> float:
    # A hash, because no library promises that its generator's normal draws will never change.
    digest = hashlib.blake2b(f"{seed} {exact(step)}".encode(), digest_size=6).digest()
    return statistics.NormalDist().inv_cdf((int.from_bytes(digest, "big") + 0.5) / 2**48)


def _wave(done: float) -> float:
    """1 at 0, falling to 0 at 1."""
    return (1 + math.cos(math.pi * done)) / 2
