"""Batches of bounded size, and the Poisson sampler."""

from hushgrad.opacus import _absent
from hushgrad.opacus.utils import batch_memory_manager, uniform_sampler

__all__ = ["batch_memory_manager", "uniform_sampler"]

__getattr__ = _absent.explainer(__name__)
