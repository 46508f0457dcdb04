"""Stored files. They are written whole or not at all, carry a format version, and hold no code."""

import hashlib
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from nanorudder.text import InputError

FORMAT = 2
OUT = Path("out")
ABANDONED = 600  # seconds after which a half-written file is taken to be a killed process's


def check_writable(path: Path) -> None:
    """Fail now, and not after the work, if this file cannot be written."""
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def sweep(folder: Path, age: float = ABANDONED) -> None:
    for partial in folder.glob("*.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime >= age:
                partial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep(path.parent)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")  # each thread has its own
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_file(path: Path, kind: str, contents: dict[str, Any], overwrite: bool = True) -> None:
    written = path if overwrite else path.with_stem(f"{path.stem[:40]}-{uuid.uuid4().hex[:8]}")
    with replacing(written) as file:
        try:
            torch.save({"format": FORMAT, "kind": kind, **contents}, file)
        except RuntimeError:  # which is how torch reports a failed write
            raise InputError(f"cannot write {path}; is the disk full?") from None
    if not overwrite:
        try:
            path.touch(exist_ok=False)  # of several writers, exactly one succeeds
        except FileExistsError:
            raise InputError(f"{path} exists, so this {kind} is kept as {written}") from None
        written.replace(path)


def load_file(path: Path, kind: str, mmap: bool = False) -> dict[str, Any]:
    if not os.path.exists(path):
        raise InputError(f"cannot find {path}")
    path.open("rb").close()  # a forbidden file is reported as such, not as damaged
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception:  # damage surfaces as errors of many kinds
        raise InputError(f"{path} is damaged, or is no {kind} file") from None
    if not isinstance(contents, dict) or contents.get("kind") != kind:
        raise InputError(f"{path} is no {kind} file")
    if contents["format"] > FORMAT:
        raise InputError(f"{path} has format {contents['format']}; it needs a newer nanorudder")
    return contents


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
