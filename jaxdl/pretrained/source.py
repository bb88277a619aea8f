"""Where a checkpoint's files are: in a folder, or on the hub."""

import json
import os
import re
from pathlib import Path

from jaxdl._util import extras
from jaxdl._util.files import local_path
from jaxdl._util.types import JsonObject

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"


class Source:
    """A folder that exists, or else a name on the hub, whose files are fetched as needed."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self._revision = os.fspath(name), revision
        folder = local_path(name)
        self._folder = folder if folder.is_dir() else None
        if self._folder is None and not (isinstance(name, str) and _HUB_NAME.fullmatch(name)):
            raise FileNotFoundError(
                f"{self.name!r} is neither a folder nor a name such as 'distilbert/distilgpt2'."
            )
        if self._folder is not None and revision is not None:
            raise ValueError(f"revision= is for a name on the hub, but {self.name!r} is a folder.")

    def config(self) -> JsonObject:
        return _read_json(self._file("config.json"))

    def weights(self) -> list[Path]:
        """The one safetensors file, or its shards."""
        try:
            return [self._file(_WEIGHTS)]
        except (FileNotFoundError, ConnectionError) as error:
            single = error
        try:
            index = self._file(_INDEX)
        except (FileNotFoundError, ConnectionError):
            if isinstance(single, ConnectionError):
                raise single from None
            raise FileNotFoundError(
                f"{self.name!r} has no {_WEIGHTS} or {_INDEX}. Pickles such as pytorch_model.bin "
                "can run code and are not read; transformers' save_pretrained converts them."
            ) from None
        places = _read_json(index).get("weight_map")
        shards = list(places.values()) if isinstance(places, dict) else []
        if not shards or not all(isinstance(s, str) and Path(s).name == s for s in shards):
            raise ValueError(f"{index} must have a weight_map that names files beside it.")
        return [self._file(shard) for shard in sorted(set(shards))]

    def _file(self, name: str) -> Path:
        if self._folder is None:
            return self._download(name)
        if not (self._folder / name).is_file():
            saved = name == "config.json" and (self._folder / "model.json").exists()
            hint = " What jaxdl.save wrote is read by jaxdl.load." if saved else ""
            raise FileNotFoundError(f"The folder {self.name!r} has no {name}.{hint}")
        return self._folder / name

    def _download(self, name: str) -> Path:
        hub, errors = (extras.require(f"huggingface_hub{m}", "hub") for m in ("", ".errors"))
        problem: Exception
        try:
            file = Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            problem = ConnectionError(
                f"{self.name!r} is not a folder, its {name} is not in the cache, and the hub did "
                f"not give it ({_first_line(error.__cause__ or error)}). Check the name and the "
                "network, or give a folder."
            )
        except errors.RemoteEntryNotFoundError:
            problem = FileNotFoundError(f"{self.name!r} on the hub has no {name}.")
        except errors.RevisionNotFoundError:
            problem = FileNotFoundError(f"{self.name!r} has no revision {self._revision!r}.")
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = FileNotFoundError(
                f"{self.name!r} is neither a folder nor a model on the hub that you may read. "
                "Check the name; for a private or gated model, run: hf auth login"
            )
        except errors.HTTPError as error:
            problem = ConnectionError(
                f"Fetching {name} of {self.name!r} failed ({_first_line(error)}). Try again."
            )
        else:
            # The cache keeps a commit's files in a folder of its name. The rest come from it too.
            self._revision = file.parent.name
            return file
        raise problem


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _read_json(file: Path) -> JsonObject:
    try:
        contents = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}.") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{file} must hold a JSON object, not a {type(contents).__name__}.")
    return contents
