"""All that the supervisor does only for the user's own code, which a restart runs again from its first line."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.records import file_names
from macml.runner.records.job import Job
from macml.runner.records.protocol import ScriptAttempt
from macml.runner.records.story import Story
from macml.runner.supervisor.redirected_stdout import RedirectedStdout
from macml.runner.supervisor.script_command import ScriptCommand
from macml.runner.supervisor.script_files import ScriptFiles

_LARGEST_KEPT_RECORD = 1 << 30


class ScriptRun:
    """Prepares the disk for each attempt of one command, and tidies it at the end."""

    def __init__(
        self,
        job: Job,
        folder: Path,
        story: Story,
        report: e.Report,
        command: ScriptCommand,
        stdout: RedirectedStdout | None,
    ) -> None:
        """`stdout` is given if standard output is a file of the script's own."""
        self._folder = folder
        self._is_script = job.kind.owns_its_process
        self._story = story
        self._report = report
        self._command = command
        self._stdout = stdout
        self._earlier_attempts = len(story.attempts)
        self.files = ScriptFiles(job, folder, story, report)

    def prepare_attempt(self) -> ScriptAttempt:
        """Put back what the next attempt must not find, and describe that attempt. Raises FileNotPutBack."""
        number = len(self._story.attempts) - self._earlier_attempts
        if number == 0:
            self._command.begin(self._report)
        attempt = ScriptAttempt(
            self._command.key,
            number,
            self._command.is_rerun,
            self._stdout is not None,
            self._command.adds_epochs,
        )
        starts_over = self.files.prepare(attempt.log_in(self._folder).name)
        if number and starts_over and self._stdout is not None and not self._stdout.cut_back():
            self._report(
                e.Notice(
                    "Another program has written to the file behind standard output too, so it keeps what the script "
                    "printed before the restart."
                )
            )
        return attempt

    def close(self, status: str) -> None:
        """Tidy up at the end of the command. A finished run keeps its recorded steps only if it can go on."""
        self.files.close(status)
        if status != "finished":
            return
        folder = self._folder / file_names.STEPS
        parts = list(
            folder.glob("*fit-[0-9]*.npz")
        )  # A script may keep files of its own in a folder of that name.
        has_one_fit = [fit.optimizer is not None for fit in self._story.fits.values()] == [True]
        if (
            self._is_script
            and has_one_fit
            and sum(path.stat().st_size for path in parts) <= _LARGEST_KEPT_RECORD
        ):
            return
        for path in parts:
            path.unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()
        shutil.rmtree(self._folder / file_names.INPUT_LOGS, ignore_errors=True)

    def take_back_if_untrained(self) -> None:
        """After a worker has stopped the run, undo all that this command has done if it has not trained."""
        attempts = self._story.attempts[self._earlier_attempts :]
        if attempts and not any(attempt.steps_done for attempt in attempts):
            self.files.undo_the_attempt()
            self._command.take_back()
