"""What make_private returns for an optimizer."""

from hushgrad.opacus import _absent
from hushgrad.opacus.optimizers.optimizer import DPOptimizer

__all__ = ["DPOptimizer"]

__getattr__ = _absent.explainer(__name__)
