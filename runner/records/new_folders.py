"""A run's or a sweep's folder appears whole or not at all, and never in place of someone else's files."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.run_folder import holds_a_run, locked, stored_job, story_of

_LOGS = f"{file_names.LOGS}/attempt-*.log"
_IGNORE_ALL = "# Written by macml-train. A run may hold rows of your data, and secrets.\n*\n"
_OF_ANY_FOLDER = (
    file_names.SWEEP,
    file_names.SUMMARY,
    file_names.EVENTS,
    file_names.REPORT,
    file_names.MODEL,
    file_names.DEFINITIONS,
    file_names.TRIED_BATCH,
    file_names.OUT_OF_FOLD,
)
OF_A_SWEEP = (*_OF_ANY_FOLDER, file_names.RESULTS, file_names.MULTIRUN)
OF_A_RUN = (
    *_OF_ANY_FOLDER,
    file_names.WEIGHTS,
    file_names.INPUTS,
    file_names.HYDRA,
    file_names.STEPS,
    file_names.CALL,
    file_names.RESULT,
    file_names.STDIN,
    file_names.PARTIAL_OUTPUT,
    f"{file_names.CHECKPOINTS}/fit-*-step-*.npz",
    _LOGS,
)
OF_A_SCRIPT = (*OF_A_RUN, file_names.SOURCE)
OF_A_CONFIG_JOB = (*OF_A_RUN, file_names.VALIDATION, file_names.REVIEW)


def check_unused(folder: Path, key: str, names: Iterable[str] = OF_A_RUN) -> None:
    """Raise BadInput if the folder holds a run, or any of the `names`. `key` is how the user names the folder."""
    if holds_a_run(folder):
        raise BadInput(
            f"{folder} holds another run. Continue it with resume={folder}, or choose another {key}."
        )
    for path in itertools.chain.from_iterable(map(folder.glob, names)):
        raise BadInput(
            f"{folder} is in use: it holds {path.relative_to(folder)}, which would be overwritten. "
            f"Choose another {key}."
        )


@contextlib.contextmanager
def create_folder(folder: Path, key: str, names: Iterable[str] = OF_A_RUN) -> Iterator[Path]:
    """Yield the place for a folder's first files. Of two commands that name one folder, only one gets it."""
    scratch = folder.parent / f".partial-{uuid.uuid4().hex}"
    try:
        check_unused(folder, key, names)
        if folder.is_dir():
            with locked(folder):
                check_unused(folder, key, names)
                yield folder
            return
        scratch.mkdir(parents=True)
        (scratch / file_names.GITIGNORE).write_text(_IGNORE_ALL)
        yield scratch
        scratch.rename(folder)
    except OSError as error:
        check_unused(folder, key, names)
        raise BadInput(
            f"{folder} cannot be made: {error.strerror}. Make room, or choose another {key}."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def clear_a_failed_start(folder: Path) -> None:
    """Make way for the mended command, if the folder holds a config job that failed before its first step."""
    with contextlib.suppress(BadInput, OSError):  # Then the folder is refused as one that is in use.
        if not (holds_a_run(folder) and stored_job(folder).kind.from_config):
            return
        with locked(folder):
            story = story_of(folder)
            has_work = any(each.last_step for each in story.attempts) or any(
                (folder / file_names.CHECKPOINTS).glob("*")
            )
            if story.status != "failed" or has_work or (folder / file_names.MODEL).exists():
                return
            shutil.rmtree(folder / file_names.HYDRA, ignore_errors=True)
            for name in (_LOGS, file_names.REPORT, file_names.SUMMARY, file_names.EVENTS, file_names.JOB):
                for path in folder.glob(name):
                    path.unlink()


def remove_our_gitignore(folder: Path) -> None:
    """Remove the `.gitignore` of a folder that holds nothing else, unless it is the user's own."""
    path = folder / file_names.GITIGNORE
    with contextlib.suppress(OSError, ValueError):
        if list(folder.iterdir()) == [path] and path.read_text() == _IGNORE_ALL:
            path.unlink()


def remove_unused(folder: Path, *names: str) -> None:
    """Remove the first files of a folder in which nothing has run, and the folder if that empties it."""
    with contextlib.suppress(OSError):
        for name in (*names, file_names.LOCK):
            if (folder / name).is_dir():
                shutil.rmtree(folder / name)
            (folder / name).unlink(missing_ok=True)
        remove_our_gitignore(folder)
        folder.rmdir()
