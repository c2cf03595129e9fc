"""The stock attention layer."""

from typing import Any

import torch
from torch import nn

from hushgrad.opacus import _absent


class DPMultiheadAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention`, which also loads the state dicts of Opacus's layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A seed gives the weights that it gives in Opacus: those of four linear layers.
        with torch.random.fork_rng([]):
            super().__init__(*args, **kwargs)
        bias, width = self.in_proj_bias is not None, self.embed_dim
        sources = {"qlinear": width, "klinear": self.kdim, "vlinear": self.vdim, "out_proj": width}
        layers = nn.ModuleDict({name: nn.Linear(n, width, bias) for name, n in sources.items()})
        state = layers.state_dict()
        if self.bias_k is not None:
            state.update({f"seq_bias_{part}.bias": torch.randn(width) for part in "kv"})
        if not self.out_proj.weight.is_meta:
            self.load_state_dict(state)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # Inside a larger model, Opacus saves a linear layer each for queries, keys and values.
        for kind in ("weight", "bias"):
            keys = [f"{prefix}{part}linear.{kind}" for part in "qkv"]
            if all(key in state_dict for key in keys):
                parts = [state_dict.pop(key) for key in keys]
                if kind == "bias" or self.in_proj_weight is not None:
                    state_dict[f"{prefix}in_proj_{kind}"] = torch.cat(parts)
                else:
                    names = (f"{prefix}{part}_proj_weight" for part in "qkv")
                    state_dict.update(zip(names, parts, strict=True))
        for part in "kv":
            if (key := f"{prefix}seq_bias_{part}.bias") in state_dict:
                state_dict[f"{prefix}bias_{part}"] = state_dict.pop(key).view(1, 1, -1)
        super()._load_from_state_dict(state_dict, prefix, *rest)


__getattr__ = _absent.explainer(__name__)
