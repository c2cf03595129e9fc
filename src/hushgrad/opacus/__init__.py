"""Runs programs written for Opacus 1.6: change `opacus` to `hushgrad.opacus` in their imports.

docs/opacus.md lists every difference.
"""

from hushgrad.opacus import _absent, accountants, layers, schedulers, utils, validators
from hushgrad.opacus.grad_sample import GradSampleModule
from hushgrad.opacus.privacy_engine import PrivacyEngine

__version__ = "1.6.0"
"""The version of Opacus whose interface this follows."""

__all__ = [
    "GradSampleModule",
    "PrivacyEngine",
    "accountants",
    "layers",
    "schedulers",
    "utils",
    "validators",
]

__getattr__ = _absent.explainer(__name__)
