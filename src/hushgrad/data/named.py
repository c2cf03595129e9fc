"""Public data sets by name: from HUSHGRAD_DATA, or else fetched once into the user's cache."""

import os
from pathlib import Path

from hushgrad.data import folders
from hushgrad.data.rows import Rows
from hushgrad.data.settings import DataSettings

# With this before it, a name is never taken for a path. Runs store it so.
PREFIX = "public:"
# Tried in turn. The checksums, not the hosts, are what is trusted.
ORIGINS = {
    "names": ("https://raw.githubusercontent.com/spro/practical-pytorch/ff2b4c4/data/names",),
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist",
    ),
}
# A line for each file: its SHA-256, its size and SET/FILE.
CHECKSUMS = Path(__file__).with_name("checksums.txt")


def recognises(path: Path) -> bool:
    """A path of the same name wins, unless it is a run, as after `train mnist --out mnist`."""
    if str(path).removeprefix(PREFIX) not in ORIGINS:
        return False
    return str(path).startswith(PREFIX) or not path.exists() or (path / "private" / "lock").exists()


def anchored(source: str) -> str | None:
    """What to store for a name, so that it means the same from any folder."""
    return PREFIX + Path(source).name.removeprefix(PREFIX) if recognises(Path(source)) else None


def read(path: Path, settings: DataSettings) -> dict[str, Rows]:
    return folders.read(locate(str(path).removeprefix(PREFIX)), settings)


def cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (home if home.is_absolute() else Path.home() / ".cache") / "hushgrad"


def locate(name: str) -> Path:
    """The folder that holds the data set, fetching whatever the cache lacks."""
    given = os.environ.get("HUSHGRAD_DATA")
    if given and (own := Path(given).expanduser() / name).is_dir():
        return own
    from hushgrad.data.downloads import File, fetch

    listed = (line.split() for line in CHECKSUMS.read_text("ascii").splitlines())
    files = [
        File(path.partition("/")[2], int(size), digest)
        for digest, size, path in listed
        if path.startswith(f"{name}/")
    ]
    mirror = os.environ.get("HUSHGRAD_MIRROR")
    origins = (f"{mirror.rstrip('/')}/{name}",) if mirror else ORIGINS[name]
    fetch(files, origins, cache() / name)
    return cache() / name
