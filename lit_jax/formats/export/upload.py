"""An export's way to the Hugging Face Hub, for an output named hf://user/name."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RepositoryNotFoundError

from input_pipeline.errors import InputError
from lit_jax.formats import hub
from lit_jax.formats.staging import temporary_folder

log = logging.getLogger(__name__)

SCHEME = "hf://"


def repository(output: Path | str) -> str | None:
    """Returns the hub id that `output` names, or None for a folder."""
    if not str(output).startswith(SCHEME):
        return None
    name = str(output).removeprefix(SCHEME).rstrip("/")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"{output} names no model on the hub. Write {SCHEME}user/name.")
    return name


def check(name: str, public: bool) -> None:
    """Raises `InputError` unless the user is logged in, and the repository is new, or empty and as visible as asked."""
    if not huggingface_hub.get_token():
        raise InputError(f"Uploading to {SCHEME}{name} needs a token that may write. Run `hf auth login`.")
    with _reaching(name), contextlib.suppress(RepositoryNotFoundError):
        info = huggingface_hub.HfApi().model_info(name)
        if any(file.rfilename != ".gitattributes" for file in info.siblings or ()):
            raise InputError(f"{SCHEME}{name} already has files, and an export overwrites nothing. Name a new model.")
        if info.private and public:
            raise InputError(f"{SCHEME}{name} exists, and is private. Leave out --public, or name a new model.")
        if not info.private and not public:
            raise InputError(f"{SCHEME}{name} exists, and is public. Add --public, or name a new model.")


@contextlib.contextmanager
def staging(name: str, public: bool) -> Iterator[Path]:
    """Yields an empty local folder. If the block succeeds, the repository gets all of its files in one commit."""
    with temporary_folder("the export") as folder:
        yield folder
        _send(folder, name, public)


def _send(folder: Path, name: str, public: bool) -> None:
    check(name, public)  # again, as writing the folder took a while
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    with _reaching(name):
        api = huggingface_hub.HfApi()
        url = api.create_repo(name, private=not public, exist_ok=True)
        additions = [huggingface_hub.CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in paths]
        api.create_commit(name, additions, commit_message="Export with lit_jax")
    log.info("Uploaded to %s, which is %s.", url, "public" if public else "private")


@contextlib.contextmanager
def _reaching(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's client has no common base for its errors and its transport's
        raise InputError(f"Cannot upload to {SCHEME}{name}: {hub.reason(error)}") from None
