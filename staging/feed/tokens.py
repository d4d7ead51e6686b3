"""The secret that a server and its loaders share. It is only ever read from a file.

An argument would show in `ps`, and Slurm copies a job's environment to its spool and accounting.
"""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from staging.feed.errors import FeedError

VARIABLE = "SFIT_FEED_TOKEN_FILE"
DEFAULT = "~/.config/slurmfit/feed.token"
# Anyone who records a handshake can test guesses offline, so a password is too weak.
MIN_BYTES = 32
MAX_BYTES = 4096


def token_path(given: str | os.PathLike[str] | None) -> Path:
    return Path(given or os.environ.get(VARIABLE) or DEFAULT).expanduser()


def make_token(path: Path) -> None:
    """Creates the file if it is missing. Servers that start together all get the same token."""
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temp, suppress(FileExistsError):
        print(secrets.token_hex(MIN_BYTES), file=temp, flush=True)
        os.link(temp.name, path)


def read_token(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            mode, token = os.fstat(file.fileno()).st_mode, file.read(MAX_BYTES).strip()
    except OSError as error:
        raise FeedError(
            f"cannot read the token in {path}: {error.strerror}; "
            f"`sfit feed serve` makes one, and {VARIABLE} says where it is"
        ) from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise FeedError(f"other users have access to the token in {path}; `chmod 600` it")
    if len(token) < MIN_BYTES:
        raise FeedError(
            f"the token in {path} has under {MIN_BYTES} characters; "
            "delete it, and `sfit feed serve` makes one"
        )
    return token
