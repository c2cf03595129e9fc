"""The site's generated pages: the README as its front, and every command's flags."""

import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from hushgrad.cli import commands

ROOT = Path(__file__).parent.parent


def front_page() -> str:
    readme = (ROOT / "README.md").read_text("utf-8")
    readme = re.sub(r"\[([^]]+)\]\(LICENSE\)", r"\1", readme)
    return readme.replace("](docs/", "](").replace("](CONTRIBUTING.md", "](contributing.md")


def cell(text: str) -> str:
    return re.sub(r"([][|*_<])", r"\\\1", " ".join(text.split()))


def command_reference() -> str:
    lines = ["# Command reference", "", "This is what `hushgrad COMMAND --help` prints."]
    for name in commands.COMMANDS:
        command = commands.load(name)
        context = typer.Context(command, info_name=f"hushgrad {name}")
        usage = " ".join([context.info_name, *command.collect_usage_pieces(context)])
        lines += ["", f"## {name}", "", f"    {usage}", "", command.help, ""]
        lines += ["| Flag | Meaning |", "|---|---|"]
        for flag, meaning in filter(None, (p.get_help_record(context) for p in command.params)):
            lines.append(f"| `{flag.replace('|', ', ')}` | {cell(meaning)} |")
    return "\n".join(lines)


def on_files(files, config):
    pages = {
        "index.md": front_page(),
        "commands.md": command_reference(),
        "contributing.md": (ROOT / "CONTRIBUTING.md").read_text("utf-8").replace("](docs/", "]("),
    }
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files
