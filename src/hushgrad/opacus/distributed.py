"""Importable, since programs often use it only when started on several processes."""

from typing import Any

from torch import nn

from hushgrad.opacus import _absent


class DifferentiallyPrivateDistributedDataParallel(nn.Module):
    """Not offered: use `hushgrad.PrivateTraining`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise _absent.NotOffered(type(self).__name__, _absent.MANY_PROCESSES)


__getattr__ = _absent.explainer(__name__)
