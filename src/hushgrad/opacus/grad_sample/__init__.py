"""What make_private returns for a model."""

from hushgrad.opacus import _absent
from hushgrad.opacus.grad_sample.grad_sample_module import GradSampleHooks, GradSampleModule
from hushgrad.opacus.grad_sample.utils import register_grad_sampler, register_norm_sampler

__all__ = ["GradSampleHooks", "GradSampleModule", "register_grad_sampler", "register_norm_sampler"]

__getattr__ = _absent.explainer(__name__)
