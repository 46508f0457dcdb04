"""Finding a pretrained model's files, in a folder or on the Hugging Face Hub, and again later."""

import hashlib
import importlib.util
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from bpe import Tokenizer
from console import InputError
from disk import DATA, parse_json, read_text
from nanorudder.files.prompts import read_lines

SMALL_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"]
SMALL_FILES += ["chat_template.jinja", "adapter_config.json"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def require(extra: str, *modules: str, because: str = "") -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            install = f'in the repository: pip install ".[{extra}]"'
            raise InputError(f"{because}{module} is needed, and missing; {install}")


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    if not isinstance(value := parse_json(read_text(path, 10**9), path), dict):
        raise InputError(f"{path}: not a JSON object")
    return value


def why_not_fetched(name: str, error: BaseException) -> str:
    """The hub's client has no common base class for its errors, and wraps some in others."""
    causes = [error, error.__cause__]
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}
    if "GatedRepoError" in kinds:
        return f"'{name}' is gated: accept its terms on huggingface.co, then run `hf auth login`"
    if "HFValidationError" in kinds:
        return f"'{name}' is neither a folder nor a model's name, such as owner/model"
    if "RepositoryNotFoundError" in kinds or 404 in statuses:
        return f"no folder or public model is called '{name}'; check the spelling"
    if statuses & {401, 403}:
        return f"access to '{name}' was refused; check your token (`hf auth login`) and any proxy"
    if kinds & {"LocalEntryNotFoundError", "ConnectionError", "ConnectError"}:
        return f"'{name}' has not been downloaded, and huggingface.co cannot be reached"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"the download of '{name}' did not finish ({cause}); run the command again"


def is_whole(folder: Path, *more: str) -> bool:
    """Whether it has all that a model needs, which a cleaned cache or a broken download has not."""
    needed = [folder / name for name in ("config.json", "tokenizer.json", *more)]
    return all(map(os.path.exists, needed + weight_paths(folder)))


def fetch(name: str, revision: str | None) -> Path:
    """A model that is in the cache opens without a word to the hub, which may be slow to answer."""
    from huggingface_hub import snapshot_download

    files = SMALL_FILES + WEIGHTS
    if revision is None:  # one is only named when the cache lacks some of its files
        with suppress(OSError):
            folder = Path(snapshot_download(name, allow_patterns=files, local_files_only=True))
            if is_whole(folder, "tokenizer_config.json"):
                return folder
    return Path(snapshot_download(name, revision=revision, allow_patterns=files))


def locate(name: str, revision: str | None = None) -> Path:
    """The folder that holds a model: `name` itself, or a download from the Hugging Face Hub."""
    if os.path.isdir(name):
        folder = Path(name).resolve()
    elif os.path.isabs(name) or name.startswith("."):
        raise InputError(f"the folder {name} does not exist")
    else:
        require("hf", "huggingface_hub")
        try:
            folder = fetch(name, revision)
        except Exception as error:
            raise InputError(why_not_fetched(name, error)) from None
    if not (folder / "config.json").exists():
        raise InputError(f"'{name}' has no config.json, so it is no model of transformers'")
    if not any(folder.glob("model*.safetensors")):
        raise InputError(
            f"'{name}' has no safetensors weights. Weights in .bin files can run code, so they are "
            "not read: load them in transformers, and save_pretrained to a folder"
        )
    return folder


def starts(tokenizer: Tokenizer, context: int) -> list[list[int]]:
    """What comes before the ordinary text of a fit: for a chat model, some everyday questions."""
    if tokenizer.chats:
        lines = read_lines(DATA / "questions.txt")
        framed = [tokenizer.chat([{"role": "user", "content": line}]) for line in lines]
        if max(map(len, framed)) < context // 2:
            return framed
    return [tokenizer.start or [tokenizer.eos]]


def fingerprint(folder: Path) -> str:
    """Of a local model: all of a small file, and 4,096 evenly spread pieces of a large one."""
    contents = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("tokenizer.json")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 4096)):
                file.seek(offset)
                contents.update(file.read(4096))
    return contents.hexdigest()


def origin(name: str, folder: Path, starts: list[list[int]]) -> dict[str, Any]:
    """What a run keeps of its model. A download needs no fingerprint: its folder is a revision."""
    found: dict[str, Any] = {"name": name, "folder": str(folder), "complete": True}
    found |= {"frame": starts[0]} if len(starts) > 1 else {}
    return found | {"fingerprint": fingerprint(folder)} if os.path.isdir(name) else found


def locate_again(origin: dict[str, Any], run: Path) -> Path:
    """The model that a run was fitted on."""
    folder, name = Path(origin["folder"]), origin["name"]
    downloaded = folder.parent.name == "snapshots"  # and named after its revision
    if downloaded and not is_whole(folder):  # the hub's cache has been cleaned
        return locate(name, revision=folder.name)
    if not folder.is_dir():
        if not os.path.isdir(name):
            raise InputError(f"{run} was fitted on the model in {folder}, which has been moved")
        folder = Path(name).resolve()  # the run has moved along with it
    if downloaded and "complete" not in origin and not (folder / "tokenizer_config.json").exists():
        with suppress(InputError):  # format 1 did not fetch the chat template
            locate(name, revision=folder.name)
    if "fingerprint" in origin and origin["fingerprint"] != fingerprint(folder):
        raise InputError(f"the model in {folder} has changed since {run} was fitted; use --model")
    return folder


def weight_paths(folder: Path) -> list[Path]:
    """As in transformers, a single file comes before an index, which may be an earlier save's."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    shards = {} if single.exists() else read_json(index, optional=True).get("weight_map", {})
    return [folder / name for name in set(shards.values())] or [single]


def weight_files(folder: Path) -> dict[str, Any]:
    """For each tensor's name, the open file that holds it."""
    require("hf", "safetensors")
    from safetensors import SafetensorError, safe_open

    try:
        files: list[Any] = [safe_open(path, "pt") for path in weight_paths(folder)]
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{folder}: damaged weights ({error})") from None
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118
