"""Validators and fixers of your own."""

from collections.abc import Callable, Sequence
from typing import Any

from hushgrad.opacus.validators.module_validator import ModuleValidator

Rule = Callable[..., Any]


def _adding(table: dict[type, Rule], kinds: type | Sequence[type]) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        table.update(dict.fromkeys([kinds] if isinstance(kinds, type) else kinds, rule))
        return rule

    return add


def register_module_validator(
    target_class_or_classes: type | Sequence[type],
) -> Callable[[Rule], Rule]:
    """Decorates a function from a layer of these classes to a list of errors."""
    return _adding(ModuleValidator.VALIDATORS, target_class_or_classes)


def register_module_fixer(target_class_or_classes: type | Sequence[type]) -> Callable[[Rule], Rule]:
    """Decorates a function from a layer of these classes to the one that replaces it."""
    return _adding(ModuleValidator.FIXERS, target_class_or_classes)
