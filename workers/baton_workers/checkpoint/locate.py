"""From what the user typed to a folder on this machine."""

import os
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton_workers.checkpoint.quantised import FOREIGN_FILES, check_folder
from baton_workers.checkpoint.settings import Settings
from baton_workers.checkpoint.tensors import INDEX_FILE, shard_names
from baton_workers.errors import SetupError

DEMO = "demo"  # The name of the bundled model. A folder of that name is ./demo.
DEMO_FOLDER = Path(__file__).with_name("demo")

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
    *FOREIGN_FILES,
]


def locate(model: str, *, weights: bool, check: Callable[[Settings], object]) -> Path:
    """The folder of `model`, downloaded if it is a hub name. `check` sees config.json before weights are fetched."""
    folder = DEMO_FOLDER if model == DEMO else Path(os.path.expanduser(model))
    if model and folder.is_dir():
        check_folder(folder)
        check(Settings.read(folder / "config.json"))
        return folder.resolve()
    if folder.exists() or model.startswith((".", "/", "~")) or not model:
        raise SetupError(f"{model!r} is not a folder; give the folder that holds config.json, or a Hugging Face name")

    with disable_progress_bars():
        folder = _download(model, _SMALL_FILES)
    check_folder(folder)
    check(Settings.read(folder / "config.json"))
    if weights and (missing := [name for name in shard_names(folder) if not (folder / name).exists()]):
        _download(model, missing, revision=folder.name)  # The cache names the folder after its commit.
    return folder


def _download(model: str, files: list[str], revision: str | None = None) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=files, revision=revision))
    except HFValidationError:
        reason = "it is neither a folder nor a valid Hugging Face name"
    except GatedRepoError:
        reason = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except RepositoryNotFoundError:
        reason = "there is no such folder, and the hub has no such model (a private one needs HF_TOKEN)"
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        if isinstance(cause, HfHubHTTPError) and cause.response is not None:
            reason = f"the hub answered with HTTP {cause.response.status_code}"
        else:
            reason = " ".join(str(error).split())
    raise SetupError(f"cannot download {model}: {reason}")
