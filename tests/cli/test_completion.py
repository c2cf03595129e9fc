"""Completion, as a real bash asks for it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
eval "$(hushgrad --show-completion)"
COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
_hushgrad_completion hushgrad
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        (["tr"], ["train"]),
        (["train", "--adversarial-rad"], ["--adversarial-radius"]),
        (["train", "--clipping", "p"], ["per-layer"]),
        (["train", "--config", "names"], ["names", "names-tutorial"]),
    ],
)
def test_bash_completes(typed, offered):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-c", SCRIPT, "bash", "hushgrad", *typed]
    done = subprocess.run(command, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert done.stdout.split() == offered, done.stderr
