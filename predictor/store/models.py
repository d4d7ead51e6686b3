"""state_dir/models: a numbered folder for each trained model, and which one is in use."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from predictor.errors import PredictorError
from predictor.store import model_files
from predictor.store.model_files import Training
from predictor.store.ownership import hand_over, locked, make_directory, replace_json, settle

# With nightly training, ten days to notice that a model should be rolled back.
KEPT = 10
# However many new models are turned down, the model in use and this many before it stay.
KEPT_EARLIER = 2
NO_MODEL = 0
MODELS = "models"
CHOICE_FORMAT = 1


class TrainingRuns(PredictorError):
    """Another process is training."""


@dataclass(frozen=True)
class ModelChoice:
    """The file `current`. It is replaced whole, which is what swaps a model in."""

    version: int = NO_MODEL
    held: bool = False
    """An admin rolled back to it, so unattended training leaves it in use."""
    earlier: tuple[int, ...] = ()
    """The models that were in use before it, oldest first."""


@dataclass(frozen=True)
class ModelDraft:
    """A model that is being trained: its future version, and the folder to fill."""

    version: int
    folder: Path
    in_use: ModelChoice
    """As it was when training began."""


class Models:
    """The trained models in a state directory, and the choice of the one in use."""

    def __init__(self, state_dir: Path) -> None:
        self._root = Path(state_dir) / MODELS

    def current(self) -> int:
        """The version in use, or 0 if jobs are sized by steady history alone."""
        return self.choice().version

    def choice(self) -> ModelChoice:
        pointer = self._root / "current"
        try:
            found = json.loads(pointer.read_text())
            if found["format"] != CHOICE_FORMAT:
                raise ValueError(found["format"])
            earlier = tuple(map(int, found["earlier"]))
            return ModelChoice(int(found["version"]), bool(found["held"]), earlier)
        except FileNotFoundError:
            return ModelChoice()
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise PredictorError(f"{pointer}: cannot be read; run sfit train") from error

    def choice_or_none(self) -> ModelChoice:
        """No model if the file cannot be read, for callers that are about to replace it."""
        try:
            return self.choice()
        except PredictorError:
            return ModelChoice()

    def trainings(self) -> list[Training]:
        """Of the models that can be read, oldest first."""
        trainings = []
        for version in self._versions():
            with suppress(PredictorError):
                trainings.append(model_files.read_training(self.folder(version)))
        return trainings

    def roll_back(self, version: int | None = None) -> int:
        """Use and hold `version`, or else the one that the current replaced. A service follows."""
        with self._choosing():
            earlier = self.choice_or_none().earlier
            if version is None:
                version = self._previous_version()
            if version != NO_MODEL:
                if version not in self._versions():
                    raise PredictorError(f"there is no model {version}; see sfit model list")
                model_files.read(self.folder(version))
            kept = earlier[: earlier.index(version)] if version in earlier else earlier
            self._choose(ModelChoice(version, held=True, earlier=kept))
        return version

    def resume(self) -> bool:
        """End the hold of a rollback. Returns whether there was one."""
        with self._choosing():
            choice = self.choice()
            if choice.held:
                self._choose(replace(choice, held=False))
        return choice.held

    def folder(self, version: int) -> Path:
        return self._root / str(version)

    @contextmanager
    def drafting(self) -> Iterator[ModelDraft]:
        """The next version and a folder to fill, which is deleted unless the block keeps it."""
        with self.no_training():
            folder = self._root / "draft"
            shutil.rmtree(folder, ignore_errors=True)  # of a run that was killed
            make_directory(folder)
            hand_over(folder)
            try:
                yield ModelDraft(
                    max(self._versions(), default=0) + 1, folder, self.choice_or_none()
                )
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def keep(self, draft: ModelDraft, *, use: bool) -> None:
        """A rollback that came during the training stands, whatever `use` says."""
        for path in (*sorted(draft.folder.rglob("*")), draft.folder):
            settle(path)
        with self._choosing():
            draft.folder.rename(self.folder(draft.version))
            settle(self._root)
            choice = self.choice_or_none()
            if use and (choice == draft.in_use or not choice.held):
                earlier = tuple(filter(None, (*choice.earlier, choice.version)))
                choice = ModelChoice(draft.version, earlier=earlier[-KEPT:])
                self._choose(choice)
            for old in set(self._versions()[:-KEPT]) - {*choice.earlier[-KEPT_EARLIER:]}:
                if old != choice.version:
                    shutil.rmtree(self.folder(old), ignore_errors=True)

    def copy_to(self, state_dir: Path, *, only_current: bool = False, link: bool = False) -> None:
        """The models and the choice among them, as they are at one moment.

        A model's files never change, so on the same disk a hard link is as good as a copy.
        """
        copy = Models(state_dir)
        copy_tree = partial(
            shutil.copytree, symlinks=True, copy_function=os.link if link else shutil.copy2
        )
        with self._choosing(), copy._choosing():
            choice = self.choice_or_none()
            for version in self._versions():
                if version == choice.version or not only_current:
                    copy_tree(self.folder(version), copy.folder(version))
            copy._choose(choice)

    def no_training(self) -> AbstractContextManager[None]:
        self._make_root()
        running = TrainingRuns(f"{self._root}: another training is running")
        return locked(self._root / "lock", running)

    @contextmanager
    def _choosing(self) -> Iterator[None]:
        """Held for moments, so that a rollback need not wait for a training."""
        self._make_root()
        descriptor = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _make_root(self) -> None:
        make_directory(self._root.parent)
        make_directory(self._root)
        hand_over(self._root)

    def _previous_version(self) -> int:
        choice = self.choice()
        for version in reversed(choice.earlier):
            with suppress(PredictorError):
                model_files.read(self.folder(version))
                return version
        way_out = "name version 0 to use no model" if choice.version else "none is in use"
        raise PredictorError(f"there is no earlier model to roll back to; {way_out}")

    def _versions(self) -> list[int]:
        return sorted(int(path.name) for path in self._root.glob("*") if path.name.isdecimal())

    def _choose(self, choice: ModelChoice) -> None:
        replace_json(self._root / "current", {"format": CHOICE_FORMAT, **asdict(choice)})
        settle(self._root)
