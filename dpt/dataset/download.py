"""Fetches files once, and checks them."""

from collections.abc import Sequence
from pathlib import Path


def download(name: str, sha256: str, mirrors: Sequence[str], folder: Path) -> Path:
    """The file appears whole or not at all, so workers may race."""
    import pooch  # slow to import, and most runs never download

    problems = []
    for mirror in mirrors:
        try:
            return Path(pooch.retrieve(mirror + name, f"sha256:{sha256}", name, folder))
        except (OSError, ValueError) as error:
            problems.append(f"\n  {mirror}{name}: {error}")
    raise OSError(
        f"Could not download {name}. Fetch it another way and pass its folder as the path."
        + "".join(problems)
    )
