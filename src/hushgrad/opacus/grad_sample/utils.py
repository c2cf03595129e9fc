"""Every layer's gradient is exact as it is, so rules for custom layers are accepted and unused."""

from collections.abc import Callable
from typing import Any, TypeVar

from hushgrad.opacus import _absent

Rule = TypeVar("Rule")


def register_grad_sampler(target_class_or_classes: Any) -> Callable[[Rule], Rule]:
    """A decorator that changes nothing."""
    return lambda rule: rule


register_norm_sampler = register_grad_sampler

__getattr__ = _absent.explainer(__name__)
