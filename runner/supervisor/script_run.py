"""All that the supervisor does only for the user's own code, which a restart runs again from its first line."""

from __future__ import annotations

from pathlib import Path

from macml.callbacks import events as e
from macml.runner.records.job import Job
from macml.runner.records.protocol import ScriptAttempt
from macml.runner.records.story import Story
from macml.runner.supervisor.redirected_stdout import RedirectedStdout
from macml.runner.supervisor.script_command import ScriptCommand
from macml.runner.supervisor.script_files import ScriptFiles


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
        attempt = ScriptAttempt(self._command.key, number, self._command.is_rerun, self._stdout is not None)
        starts_over = self.files.prepare(attempt.log_in(self._folder).name)
        if number and starts_over and self._stdout is not None and not self._stdout.cut_back():
            self._report(
                e.Notice(
                    "Another program has written to the file behind standard output too, so it keeps what the script "
                    "printed before the restart."
                )
            )
        return attempt

    def take_back_if_untrained(self) -> None:
        """After a worker has stopped the run, undo all that this command has done if it has not trained."""
        attempts = self._story.attempts[self._earlier_attempts :]
        if attempts and not any(attempt.steps_done for attempt in attempts):
            self.files.undo_the_attempt()
            self._command.take_back()
