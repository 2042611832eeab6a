"""Finds a model's files: in a folder, or by its name on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dpt.checkpoint.index import read_json, shard_names
from dpt.inference import ModelError

CONFIG, GENERATION_CONFIG, WEIGHTS = "config.json", "generation_config.json", "model.safetensors"
COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "chat_template.jinja"),
    *(GENERATION_CONFIG, "preprocessor_config.json"),
)
"""Small files that go with a model to where it is saved."""
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pdparams")


class Source:
    """The folder that has a model's files. Those of the Hub arrive in it as they are asked for.

    The Hub's client locks each file that it fetches, so a host's workers download it once.
    """

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None = None, config: str = CONFIG
    ) -> None:
        self.name, self.folder = os.fspath(source), Path(source).expanduser().absolute()
        self._is_remote = not self.folder.exists() and _may_be_on_hub(source)
        if self._is_remote:
            self.folder = Path(
                self._hub("hf_hub_download", filename=config, revision=revision)
            ).parent
        elif self.folder.is_file():
            raise NotADirectoryError(
                f"{self.name} is a file. Give the folder that has its {config}."
            )
        elif revision is not None:
            raise ValueError(f"revision is for a model on the Hub, but {self.name} is a folder.")
        self.settings = read_json(self.folder / config)

    def weights(self, name: str = WEIGHTS, companions: Iterable[str] = COMPANIONS) -> Path:
        """The path of the file of weights, or of the index of their shards."""
        single, index = self.folder / name, self.folder / f"{name}.index.json"
        self._fetch([single.name, index.name, *companions], single.exists() or index.exists())
        if single.exists():
            return single
        if index.exists():
            shards = set(shard_names(index).values())
            self._fetch(shards, all((self.folder / shard).exists() for shard in shards))
            return index
        pickles = sorted(path.name for path in self.folder.iterdir() if path.suffix in _PICKLES)
        found = f"has only pickled weights ({pickles[0]})" if pickles else f"has no {name}"
        raise ModelError(
            f"{self.name} {found}. dpt reads safetensors and never pickles, since reading one can "
            "run code. If you trust the model, load it with its own library and save it again."
        )

    def _fetch(self, names: Iterable[str], is_cached: bool) -> None:
        """Cached weights may still lack a small companion, which is fetched in silence."""
        if self._is_remote:
            self._hub(
                "snapshot_download",
                revision=self.folder.name,
                allow_patterns=sorted(set(names)),
                tqdm_class=_hidden_bar() if is_cached else None,
            )

    def _hub(self, function: str, **arguments: Any) -> str:
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError:
            raise ImportError(
                f"There is no folder {self.name}. To fetch a model of that name from the Hugging "
                "Face Hub, run `pip install 'dpt-toolkit[hub]'`."
            ) from None
        try:
            return getattr(huggingface_hub, function)(self.name, **arguments)
        except errors.LocalEntryNotFoundError as error:
            raise ConnectionError(
                f"There is no folder {self.name}, no such model is in the cache, and the Hugging "
                f"Face Hub gave no answer or refused it: {error.__cause__ or error}"
            ) from None
        except errors.HfHubHTTPError as error:
            raise FileNotFoundError(
                f"There is no folder {self.name}, and the Hugging Face Hub has no such model, or "
                f"not for your token: {error}"
            ) from None


def _hidden_bar() -> type:
    """The client draws a bar even with nothing to fetch, and its own switch is process-wide."""
    from huggingface_hub.utils.tqdm import tqdm

    class HiddenBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    return HiddenBar


def _may_be_on_hub(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, str) and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source))
