"""An epoch of the names program, under Opacus's imports and under hushgrad's.

    python -m benchmarks.drop_in [NAMES]

NAMES is the folder of surnames, by default `names` in HUSHGRAD_DATA. Both run the code of
examples/opacus_names.py in one process, and take turns. Time is CPU time on one thread, and takes
in the loader, the loss, the noise and the update. It needs Linux and glibc.
"""

import argparse
import ctypes
import json
import os
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, random_split

_PROGRAM = Path(__file__).parents[1] / "examples" / "opacus_names.py"
_PACKAGES = ("opacus", "hushgrad.opacus")
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def _timed(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _prepare(package: str, folder: str) -> tuple[Callable[[], None], float]:
    """A function that trains for an epoch, and the time that `make_private` took."""
    program: dict[str, Any] = {"__name__": "names"}
    source = _PROGRAM.read_text(encoding="utf-8")
    exec(source.replace("from hushgrad.opacus", f"from {package}"), program)
    torch.manual_seed(0)
    rows, languages = program["read"](folder)
    loader = DataLoader(random_split(rows, [0.8, 0.2])[0], 800, collate_fn=program["pad"])
    model = program["Classifier"](languages)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    start = time.process_time()
    model, optimizer, loader = program["PrivacyEngine"]().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.5,
    )
    setup = time.process_time() - start
    program["train_epoch"](model, optimizer, [next(iter(loader))])  # to warm up
    return lambda: program["train_epoch"](model, optimizer, loader), setup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="?")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="let glibc give memory back between steps, which costs Opacus far more",
    )
    options = parser.parse_args()
    if not (options.names or "HUSHGRAD_DATA" in os.environ):
        parser.error("give the folder of surnames, or set HUSHGRAD_DATA")
    folder = options.names or str(Path(os.environ["HUSHGRAD_DATA"], "names"))
    if not options.default_allocator:
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    prepared = {package: _prepare(package, folder) for package in _PACKAGES}
    rounds = [[_timed(epoch) for epoch, _ in prepared.values()] for _ in range(options.epochs)]
    found: dict[str, Any] = {
        package: {
            "epoch_seconds": round(statistics.median(times), 2),
            "make_private_seconds": round(prepared[package][1], 2),
        }
        for package, times in zip(_PACKAGES, zip(*rounds, strict=True), strict=True)
    }
    found["speedup"] = round(statistics.median(theirs / ours for theirs, ours in rounds), 2)
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
