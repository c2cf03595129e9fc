"""Federated learning: many clients train one model, and their data is never pooled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hushgrad.federated.server import Round
    from hushgrad.federated.training import FederatedTraining

# Imported on first use, so that the command line can read the settings without torch.
_HOMES = {
    "FederatedTraining": "hushgrad.federated.training",
    "Round": "hushgrad.federated.server",
}

__all__ = ["FederatedTraining", "Round"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
