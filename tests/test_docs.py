"""The docs' examples: Python blocks run, a page at a time, and commands have real flags."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from PIL import Image

import hushgrad
from hushgrad.cli import app
from hushgrad.cli.commands import load
from hushgrad.runs.config import recipes
from tests.cli.helper import PLAIN, train, write_words
from tests.cli.helper import hushgrad as run

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}

THE_RULE_IS_USED_AND_EXACT = """
from tests.clipping.reference import assert_exact, wiggle
from tests.clipping.test_rules import uncaught

model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.PReLU())
batch = {"x": torch.randn(6, 3)}
assert_exact(model, wiggle, batch)
assert uncaught(model, batch) == (set(), 1)
"""


def write_customers(name):
    lines = [
        f"{k // 2},{20 + k % 50},{['free', 'paid'][k % 2]},2023-05-01,{k},{'ny'[k % 2]}"
        for k in range(200)
    ]
    Path(name).write_text("\n".join(["customer_id,age,plan,joined,spend,churned", *lines]))
    return name


def text_run():
    train(write_words(Path("words")), "run", *PLAIN, "--steps", 1).json()
    return {"hushgrad": hushgrad}


def table_run():
    flags = "--label", "churned", "--unit", "customer_id", "--no-privacy", "--steps", 1
    train(write_customers("customers.csv"), "run", *flags).json()
    return {"hushgrad": hushgrad}


def image_run():
    pixels = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
    np.savez("digits.npz", x=pixels, y=np.arange(40) % 2)
    Image.fromarray(pixels[0]).save("seven.png")
    train("digits.npz", "digits", "--model", "mlp", "--no-privacy", "--steps", 1).json()
    return {"hushgrad": hushgrad, "np": np, "torch": torch}


def own_model():
    model = torch.nn.Linear(3, 2)
    return {
        "hushgrad": hushgrad,
        "F": torch.nn.functional,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "dataset": {"x": torch.randn(2048, 3), "y": torch.arange(2048) % 2},
        "customer_ids": torch.arange(2048) // 2,
    }


# What a page takes its reader to have already.
GIVEN = {
    "README.md": own_model,
    "cli.md": text_run,
    "report.md": text_run,
    "tables.md": table_run,
    "tasks.md": image_run,
}


def blocks(page, language):
    """Those that no `<!-- not run: reason -->` comes before."""
    found = re.findall(
        rf"(<!-- not run: [^\n]* -->\s*)?^```(?:{language})\n(.*?)^```", page, re.S | re.M
    )
    return [code for skipped, code in found if not skipped]


def commands(page):
    lines = "".join(blocks(page, "sh|bash")).replace("\\\n", " ").splitlines()
    for words in (shlex.split(line, comments=True) for line in lines):
        if "hushgrad" in words[:1] or ("torchrun" in words[:1] and "hushgrad" in words):
            words = words[words.index("hushgrad") + 1 :]
            ends = [at for at, word in enumerate(words) if word in ("<", ">", ">>", "|", "&")]
            yield words[: min(ends, default=None)]


@pytest.mark.parametrize(
    "name", [name for name, page in PAGES.items() if blocks(page, "python") and name != "models.md"]
)
def test_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    known = {"__name__": "__main__", **(GIVEN[name]() if name in GIVEN else {})}
    exec(compile("\n".join(blocks(PAGES[name], "python")), name, "exec"), known)


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_customers("customers.csv")
    outcomes = [run(*words) for words in commands(PAGES["README.md"])]
    assert [each.status for each in outcomes] == [0] * max(len(outcomes), 2), outcomes


def test_the_example_of_a_rule_is_used_and_exact():
    # In a process of its own, since it registers the rule for good.
    program = "\n".join([*blocks(PAGES["models.md"], "python"), THE_RULE_IS_USED_AND_EXACT])
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if any(commands(page))])
def test_commands_have_real_flags_and_recipes(name):
    group = typer.main.get_command(app)
    for first, *rest in commands(PAGES[name]):
        if first.startswith("-"):
            assert first in [flag for option in group.params for flag in option.opts]
            continue
        given = load(first).make_context(first, rest).params
        config = given.get("config")
        assert (
            config is None
            or config.endswith(".toml")
            or config in recipes("train" if first in ("train", "budget") else "federate")
        )


def test_every_page_is_in_the_readme():
    missing = [
        p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in PAGES["README.md"]
    ]
    assert missing == []
