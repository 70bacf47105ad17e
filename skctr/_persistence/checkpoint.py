"""Checkpoints, from which a repeated ``fit_dataset`` call resumes.

Only the training state is stored. A resumed fit repeats the earlier stages, with the same results.
"""

import hashlib
import os
import re
import time
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from skctr import __version__
from skctr._distributed import ProcessGroup
from skctr._persistence.fingerprint import compute_fingerprint
from skctr._persistence.state import FORMAT_VERSION

_SAVE_INTERVAL_SECONDS = 60
_CLOCK_INTERVAL_STEPS = 32  # between broadcasts of whether rank 0's interval has elapsed
_DIGEST_BYTES = 32  # a file begins with the SHA-256 digest of the rest
_IGNORED_SETTINGS = ("verbose", "device", "compile", "timeout")


class Checkpoint:
    """Named states in a directory. Rank 0 writes each of them atomically.

    ``seed`` is that of the fit which created the directory.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        settings: dict[str, Any],
        seed: int,
        group: ProcessGroup,
        device: torch.device,
    ) -> None:
        self.directory, self.group, self.device = Path(directory), group, device
        self._saved_time = time.monotonic()
        self._progress: Hashable = (0, 0)
        settings = settings | {"skctr": (__version__, FORMAT_VERSION), "ranks": group.size}
        current = {
            name: compute_fingerprint(value)
            for name, value in settings.items()
            if name not in _IGNORED_SETTINGS
        }
        saved = self.load("settings")
        if saved is None and any(group.gather(any(self.directory.glob("run*.pt")))):
            raise ValueError(
                f"checkpoint_dir={str(directory)!r} contains run*.pt but no settings.pt. Delete "
                "its files or pass another checkpoint_dir."
            )
        if saved is None:
            saved = {**current, "seed": seed}
            self.save("settings", saved)
        elif changed := [name for name in current if saved.get(name) != current[name]]:
            raise ValueError(
                f"The checkpoint in {directory} was written with other data or settings: "
                f"{', '.join(changed)} changed. Delete its files or pass another checkpoint_dir."
            )
        self.seed: int = saved["seed"]

    def load(self, name: str) -> Any:
        """Return the state called ``name``, or None if there is none."""
        path = self.directory / f"{name}.pt"
        exists_on_ranks = self.group.gather(path.exists())
        if not any(exists_on_ranks):
            return None
        if not all(exists_on_ranks):
            raise ValueError(f"Only some ranks see {path}. Put checkpoint_dir on shared storage.")
        with path.open("rb") as file:
            if file.read(_DIGEST_BYTES) != hashlib.file_digest(file, "sha256").digest():
                raise ValueError(
                    f"The checkpoint {path} is damaged. Delete the files in its directory or pass "
                    "another checkpoint_dir."
                )
            file.seek(_DIGEST_BYTES)
            return torch.load(file, self.device, weights_only=False)

    def save(self, name: str, state: Any) -> None:
        if self.group.rank:
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        temporary_path = self.directory / f"{name}.partial"
        with temporary_path.open("w+b") as file:
            file.write(bytes(_DIGEST_BYTES))
            torch.save(state, file, pickle_protocol=4)
            file.seek(_DIGEST_BYTES)
            digest = hashlib.file_digest(file, "sha256").digest()
            file.seek(0)
            file.write(digest)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.directory / f"{name}.pt")
        self._saved_time = time.monotonic()

    def is_due(self, step: int, progress: Hashable) -> bool:
        """Return, on all ranks alike, whether ``progress`` is new or the last save a minute old."""
        if progress != self._progress:
            self._progress = progress
            return True
        return step % _CLOCK_INTERVAL_STEPS == 0 and self.group.broadcast(
            time.monotonic() > self._saved_time + _SAVE_INTERVAL_SECONDS
        )


def validate_checkpoint_directory(directory: str | os.PathLike[str]) -> None:
    """A checkpoint needs atomic renames. ``Path`` reduces a URL's two slashes to one."""
    if not str(directory) or re.match(r"[a-zA-Z][\w+.:-]+:/", str(directory)):
        raise ValueError(
            f"checkpoint_dir={str(directory)!r} is not a directory path, and URLs are not "
            "supported. Pass a local or mounted directory, or None."
        )
