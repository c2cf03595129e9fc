"""The Rényi bound at orders of the caller's choice."""

import math
from functools import lru_cache

import numpy as np
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.rdp import rdp_privacy_accountant

from hushgrad.privacy import bounds
from hushgrad.privacy.accounting import Event


@lru_cache(maxsize=4096)
def _divergences(noise: float, rate: float, orders: tuple[float, ...]) -> bounds.Floats:
    chosen = np.array(orders)
    if rate == 1:
        return np.array(chosen / (2 * noise**2))
    found, summed = np.empty(len(orders)), (chosen < 64) & (noise >= 0.1)
    if summed.any():
        found[summed] = bounds._integrate(noise, rate, chosen[summed])
    if not summed.all():
        book = rdp_privacy_accountant.RdpAccountant(list(chosen[~summed]))
        with bounds._quiet():
            book.compose(PoissonSampledDpEvent(rate, GaussianDpEvent(noise)))
        found[~summed] = np.nan_to_num(book.rdp, nan=math.inf, posinf=math.inf)
    # Rounding can make a tiny divergence negative, which dp-accounting reads as ε = 0.
    return np.maximum(found, 0) + 1e-15


def best(events: tuple[Event, ...], delta: float, orders: tuple[float, ...]) -> tuple[float, float]:
    """The least ε over these orders, and the order that gives it."""
    if not events:
        return 0.0, 0.0
    if any(event.noise_multiplier < 1e-50 for event in events):
        return math.inf, math.nan
    total = sum(
        event.count * _divergences(min(event.noise_multiplier, 1e8), event.sample_rate, orders)
        for event in events
    )
    found, order = rdp_privacy_accountant.compute_epsilon(orders, total, delta)
    return float(found), float(order)
