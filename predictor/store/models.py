"""state_dir/models: a numbered folder for each trained model, and which one is in use."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from predictor.errors import PredictorError
from predictor.store import model_files
from predictor.store.model_files import Training
from predictor.store.ownership import hand_over, make_directory, make_file

# With nightly training, ten days to notice that a model should be rolled back.
KEPT = 10
NO_MODEL = 0


class Models:
    def __init__(self, state_dir: Path) -> None:
        self._root = Path(state_dir) / "models"

    def current(self) -> int:
        """The version in use, or 0 if jobs are sized by steady history alone."""
        pointer = self._root / "current"
        try:
            return int(pointer.read_text())
        except FileNotFoundError:
            return NO_MODEL
        except (OSError, ValueError) as error:
            raise PredictorError(f"{pointer}: cannot be read; run sfit train") from error

    def trainings(self) -> list[Training]:
        """Of the models that can be read, oldest first."""
        trainings = []
        for version in self._versions():
            with suppress(PredictorError):
                trainings.append(model_files.read_training(self.folder(version)))
        return trainings

    def roll_back(self, version: int | None = None) -> int:
        """Use `version`, or else the one before the current. A running service follows at once."""
        if version is None:
            current = self.current()
            earlier = [kept.version for kept in self.trainings() if kept.version < current]
            if not earlier:
                way_out = "name version 0 to use no model" if current else "none is in use"
                raise PredictorError(f"there is no earlier model to roll back to; {way_out}")
            version = earlier[-1]
        if version != NO_MODEL:
            if version not in self._versions():
                raise PredictorError(f"there is no model {version}; see sfit model list")
            model_files.read(self.folder(version))
        if self._root.is_dir():
            self._point_at(version)
        return version

    def folder(self, version: int) -> Path:
        return self._root / str(version)

    @contextmanager
    def drafting(self) -> Iterator[tuple[int, Path]]:
        """The next version and a folder to fill, which is put to use if the block succeeds."""
        make_directory(self._root)
        hand_over(self._root)
        with self._locked():
            version, draft = max(self._versions(), default=0) + 1, self._root / "draft"
            shutil.rmtree(draft, ignore_errors=True)  # of a run that was killed
            make_directory(draft)
            try:
                yield version, draft
                for path in (draft, *sorted(draft.rglob("*"))):
                    _settle(path)
                draft.rename(self.folder(version))
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            self._point_at(version)
            for old in self._versions()[:-KEPT]:
                shutil.rmtree(self.folder(old), ignore_errors=True)

    def _versions(self) -> list[int]:
        return sorted(int(path.name) for path in self._root.glob("*") if path.name.isdecimal())

    def _point_at(self, version: int) -> None:
        pointer = self._root / f"current.{os.getpid()}"
        pointer.unlink(missing_ok=True)
        with pointer.open("x") as file:
            print(version, file=file)
        _settle(pointer)
        pointer.replace(self._root / "current")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        make_file(self._root / "lock")
        with (self._root / "lock").open("r+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise PredictorError(f"{self._root}: another training is running") from None
            yield


def _settle(path: Path) -> None:
    """Make it private, the service's own, and safe from a power cut."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        os.fchmod(descriptor, 0o700 if path.is_dir() else 0o600)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    hand_over(path)
