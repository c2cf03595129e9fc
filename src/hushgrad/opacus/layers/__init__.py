"""torch's own layers, under the names that Opacus gives its replacements."""

from hushgrad.opacus import _absent
from hushgrad.opacus.layers.dp_multihead_attention import DPMultiheadAttention
from hushgrad.opacus.layers.dp_rnn import DPGRU, DPLSTM, DPRNN

__all__ = ["DPGRU", "DPLSTM", "DPRNN", "DPMultiheadAttention"]

__getattr__ = _absent.explainer(__name__)
