"""The parts of Opacus that are not offered. Each fails by name, and says what to use."""

import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from hushgrad.errors import HushgradError

_ROOT = "hushgrad.opacus."

MANY_PROCESSES = "hushgrad.PrivateTraining trains across processes, with the plain model."
BY_ENGINE = "PrivacyEngine.make_private makes the model, the optimizer and the loader together."
PER_ROW = "No per-row gradient is ever stored. hushgrad.Clipper gives their norms and clipped sum."
_STOCK = "Use torch's own layer or function, which works as it is."
_ACCOUNTANTS = 'Use the "prv", "rdp" or "pld" accountant.'
NO_GDP = f"Its central-limit estimate of ε can be too low. {_ACCOUNTANTS}"

# By a pattern for the name of a module or of something in one. The first match counts.
_ALTERNATIVES = {
    "(?i).*(fsdp|_tp$|TP$).*": "Sharded models are not supported. " + MANY_PROCESSES,
    "Distributed.*|SimpleDistributed.*|ddp.*|average_gradients": MANY_PROCESSES,
    "lightning|DPLightningDataModule": "Call make_private in configure_optimizers, and have "
    "train_dataloader return the loader that it gives.",
    "gdp|GaussianAccountant": NO_GDP,
    "analysis": "Set an accountant's history, and call its get_epsilon.",
    "(?i)ada_?clip.*|adaptive_clipping": 'Pass clipping="adaptive" to make_private.',
    "(?i)(dp)?perlayeroptimizer": 'Pass clipping="per_layer" to make_private.',
    "(?i).*(fast_?gradient|exp(anded|_)weights|no_?op).*|AbstractGradSample.*|gsm_base|"
    "get_(gsm|optimizer)_class|wrap_model|prepare_module|BatchSplittingSampler|"
    "CollateFnWithEmpty|wrap_collate_with_empty": BY_ENGINE,
    "functorch|per_sample_gradients_utils|create_or_accumulate_grad_sample|conv|linear|embedding|"
    "(group|layer|rms)_norm|embedding_norm_sample": PER_ROW,
    "DP(RNN|GRU|LSTM)Cell|DPRNN(Cell)?Base|RNNLinear|SequenceBias|RenameParamsMixin|param_rename|"
    "packed_sequences|tensor_utils": _STOCK,
    "batch_norm|instance_norm|lstm|gru|multihead_attention": "Use ModuleValidator.fix.",
    "module_utils|clone_module": "Use copy.deepcopy, and nn.Module's own methods.",
    "switch_generator": "Draws always come from a cryptographic stream, so leave this out.",
}


class NotOffered(HushgradError, NotImplementedError):
    """Something that Opacus has and this package does not."""

    def __init__(self, name: str, alternative: str = "") -> None:
        super().__init__(_message(name, alternative) if alternative else name)


def _message(name: str, alternative: str) -> str:
    return f"{name} is not offered by hushgrad.opacus. {alternative}"


def _fail_if_known(name: str) -> None:
    for pattern, alternative in _ALTERNATIVES.items():
        if re.fullmatch(pattern, name.rpartition(".")[2]):
            # Python would swallow the message of an AttributeError or a ModuleNotFoundError.
            raise ImportError(_message(name.removeprefix("hushgrad."), alternative))


def explainer(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def explain(name: str) -> NoReturn:
        _fail_if_known(f"{module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return explain


class _Finder:
    """Asked last, so only about modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(_ROOT):
            _fail_if_known(name)


sys.meta_path.append(_Finder)
