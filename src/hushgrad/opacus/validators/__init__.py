"""Finds and replaces the layers that cannot be trained privately."""

from hushgrad.opacus import _absent
from hushgrad.opacus.validators.module_validator import ModuleValidator
from hushgrad.opacus.validators.utils import register_module_fixer, register_module_validator

__all__ = ["ModuleValidator", "register_module_fixer", "register_module_validator"]

__getattr__ = _absent.explainer(__name__)
