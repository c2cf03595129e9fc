"""What `ModuleValidator` finds. Each is a `hushgrad.ModelError`, and so a `ValueError`."""

from hushgrad.errors import ModelError


class UnsupportedError(ModelError):
    """The base of these errors."""


class UnsupportedModuleError(UnsupportedError):
    """A layer cannot be trained privately."""


class UnsupportableModuleError(UnsupportedModuleError):
    """For validators of your own."""


class NotYetSupportedModuleError(UnsupportedModuleError):
    """For validators of your own."""


class ShouldReplaceModuleError(UnsupportedModuleError):
    """A layer needs another in its place."""


class IllegalModuleConfigurationError(UnsupportedModuleError):
    """A layer needs other settings."""
