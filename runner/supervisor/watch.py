"""Watches one attempt from its assignment to its end."""

from __future__ import annotations

import codecs
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from macml.callbacks import events as e
from macml.callbacks.events import Fault, FaultKind
from macml.runner import machine
from macml.runner.policy import race
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.policy.faults import FAULTS, Shows, shown_in
from macml.runner.policy.ladder import Decision, Tolerate
from macml.runner.records.protocol import GO_ON, INTERRUPT, STOP, Activity, Assignment
from macml.runner.supervisor.attempt_log import AttemptLog
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.supervisor.journal import Journal
from macml.runner.supervisor.process import Output, WorkerProcess
from macml.runner.supervisor.usage import Usage
from macml.runner.supervisor.watchdog import Expectations, Watchdog

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 60.0
_STANDBY_AFTER_SECONDS = 20.0


@dataclass(frozen=True)
class AttemptResult:
    """Neither finished nor at fault means that it was told to stop."""

    finished: bool = False
    fault: Fault | None = None
    decision: Decision | None = None
    """Set when the fault was judged while the worker still lived."""
    error: e.ErrorRaised | None = None
    last_step: int = 0
    own_exit_status: int | None = None
    """A script's, if it left by `os._exit`."""
    again: bool = False
    paused: bool = False
    refusal: str | None = None
    """Why the run must stop, though nothing has failed."""


@dataclass(frozen=True)
class RunHooks:
    """What an attempt's watcher asks of the run."""

    judge: Callable[[Fault], Decision]
    review_pace: Callable[[], Fault | None]
    prepare_standby: Callable[[], None]
    prepare_for_cpu: Callable[[], None]
    note_alive: Callable[[], None]


class Watch:
    """Reads one worker's output, answers its faults, and ends it if it hangs or the user interrupts."""

    def __init__(
        self,
        worker: WorkerProcess,
        assignment: Assignment,
        log: AttemptLog,
        journal: Journal,
        interrupts: Interrupts,
        hooks: RunHooks,
    ) -> None:
        self._worker = worker
        self._assignment = assignment
        self._log = log
        self._journal = journal
        self._interrupts = interrupts
        self._hooks = hooks
        self._attempt = journal.story.attempts[-1]
        monitor = assignment.job.settings.monitor
        self._watchdog = Watchdog(monitor.hang_seconds)
        self._usage = Usage(worker.stats, monitor.memory_limit_mb, assignment.plan.has("mlx"))
        self._text = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        self._result = AttemptResult()
        self._job_ended: e.JobEnded | None = None
        self._fitting = self._stop_sent = self._killed = False
        self._cpu_timed: e.DeviceTimed | None = None
        self._must_exit_by = float("inf")
        self._next_second = 0.0
        self._said_it_waits = False
        self._tolerated: set[FaultKind] = set()

    @property
    def worker_stays(self) -> bool:
        """Whether the worker has ended its job, and waits for another."""
        return self._job_ended is not None and self._job_ended.stays and not (self._killed or self._stop_sent)

    def until_the_end(self) -> AttemptResult:
        """Send the assignment, watch the worker until it ends, and return how the attempt ended."""
        self._worker.tell(self._assignment.to_line())
        while not self._killed:
            exited = self._worker.return_code is not None
            self._take(self._worker.read(0 if exited else _TICK_SECONDS))
            if exited or self.worker_stays:
                break
            self._handle_interrupts()
            self._check_usage()
            self._follow_the_users_code()
        error = self._result.error
        if (self._worker.return_code or 0) < 0 or (error is not None and error.origin != "python"):
            self._worker.kill()  # A fault leaves its children running, and writing.
        self._log.add_native(self._worker.read(0).native)
        return self._conclude()

    def _follow_the_users_code(self) -> None:
        """Record that the user's code is alive, and once a second which processes it has started."""
        self._hooks.note_alive()
        if self._assignment.job.kind.puts_files_back and time.monotonic() > self._next_second:
            self._next_second = time.monotonic() + 1
            self._worker.note_children()

    def _take(self, output: Output) -> None:
        """Log and publish what the worker has sent, and act on any fault in it."""
        # The log comes first: a checkpoint written after a failed command buffer must never count.
        alarm = self._log.add_native(output.native)
        for stream, data in (("stdout", output.stdout), ("stderr", output.stderr)):
            if data:
                self._log.write(data)
                self._journal.publish(e.Printed(self._text[stream].decode(data), stream))
        if alarm is not None and self._job_ended is None:
            self._on_fault(alarm)
        for event in output.events:
            if not self._killed:
                self._on_event(event)

    def _on_event(self, event: e.Event) -> None:
        """Publish one of the worker's events, and act on it."""
        self._journal.publish(event)
        match event:
            case e.FitStarted() | e.FitEnded():
                self._fitting = isinstance(event, e.FitStarted) and event.resumable
            case e.DeviceTimed(device="cpu", part="check"):
                self._cpu_timed = event
            case e.DeviceTimed(device="gpu", part="check") if self._will_lose_the_race(event.seconds):
                self._hooks.prepare_for_cpu()
            case e.FaultSeen():
                self._on_fault(event.fault)
                self._worker.tell(GO_ON)  # It waits for an answer; any `stop` has gone before.
            case e.StepsEnded():
                self._on_steps(event)
            case e.ErrorRaised():
                self._log.write(event.traceback.encode(), always=True)
                self._result = replace(self._result, error=event)
            case e.JobEnded():
                self._job_ended = event

    def _will_lose_the_race(self, gpu_seconds: float) -> bool:
        """Return whether the GPU's time in a check already shows that the run will move to the CPU."""
        cpu = self._cpu_timed.seconds if self._cpu_timed and self._assignment.race else None
        return race.is_long(self._attempt.steps_left, gpu_seconds) and race.loses_beyond_doubt(
            gpu_seconds, cpu
        )

    def _on_steps(self, event: e.StepsEnded) -> None:
        """Review the pace after some steps, and have a standby worker started once the run proves long."""
        if (fault := self._hooks.review_pace()) is not None:
            self._on_fault(fault)
        attempt = self._attempt
        lasted = event.time - (attempt.first_step_at or event.time)
        if lasted > _STANDBY_AFTER_SECONDS and race.is_long(attempt.steps_left, event.seconds / event.count):
            self._hooks.prepare_standby()

    def _on_fault(self, fault: Fault, *, responsive: bool = True) -> None:
        """Have a fault judged, and then let the worker go on, save and stop, or be killed."""
        if fault.step is None:
            fault = replace(fault, step=self._worker.pulse.read().step)
        save_first = responsive and FAULTS[fault.kind].weights_are_sound
        if self._stop_sent and save_first:
            return
        decision = self._hooks.judge(fault)
        if isinstance(decision, Tolerate):
            if fault.kind not in self._tolerated:
                self._tolerated.add(fault.kind)
                self._journal.publish(
                    e.Notice(f"Step {fault.step:,}: {fault.evidence.rstrip('.')}. Going on.")
                )
                if fault.kind in shown_in(Shows.LIVE_LOG):  # The worker knows nothing of it.
                    self._journal.publish(
                        e.LeftUnchecked(f"the run went on after this line: {fault.evidence}")
                    )
            return
        self._result = replace(self._result, fault=fault, decision=decision)
        if save_first:
            self._stop()
        else:
            self._kill()

    def _handle_interrupts(self) -> None:
        """Pass a signal on to the worker, so that it saves if it can. Kill it at a second Ctrl-C or a full disk."""
        if self._interrupts.insisted or self._journal.disk_error is not None:
            self._kill()
        elif self._interrupts.signal is not None and not self._stop_sent and self._job_ended is None:
            if self._fitting:
                hurry = " A second Ctrl-C stops at once." * (self._interrupts.signal == signal.SIGINT)
                self._journal.publish(e.Notice(f"Saving a checkpoint, then stopping.{hurry}"))
            if self._assignment.job.kind.owns_its_process and self._interrupts.signal == signal.SIGINT:
                self._stop(INTERRUPT)
            elif self._fitting:
                self._stop()
            else:
                self._kill()

    def _check_usage(self) -> None:
        """Sample the worker's memory, and ask the watchdog whether it has been silent for too long."""
        now = time.monotonic()
        beat = self._worker.pulse.read()
        usage = self._usage
        if (sample := usage.sample(now, beat.step, training=self._attempt.steps_done > 0)) is not None:
            self._journal.publish(sample)
        if self._job_ended or self._result.error:
            self._await_the_exit(now, beat.activity)
            return
        self._watchdog.register_pulse(beat, now, cpu_seconds=usage.cpu_seconds, stopped=usage.stopped)
        expected = self._expectations()
        if self._killed or not self._watchdog.is_overdue(expected):
            return
        tracebacks = self._worker.tracebacks()
        if self._worker.pulse.read().number != beat.number:
            return
        finding = self._watchdog.judge(tracebacks, expected)
        if finding is not None:
            self._log.write(f"\nThe worker is silent. Its tracebacks:\n{tracebacks}\n".encode(), always=True)
        if isinstance(finding, Fault):
            self._on_fault(finding, responsive=False)
        elif finding is not None:
            self._journal.publish(finding)

    def _await_the_exit(self, now: float, activity: Activity) -> None:
        """Kill a worker that has ended its job and does not exit, unless it waits for the script's own children."""
        # Not the event's own time, which counts a closed lid.
        self._must_exit_by = min(self._must_exit_by, now + _EXIT_SECONDS)
        is_waiting = activity is Activity.JOINING
        if (is_waiting and self._interrupts.signal is not None) or (
            now > self._must_exit_by and not is_waiting
        ):
            self._kill()
        elif now > self._must_exit_by - _EXIT_SECONDS / 2 and is_waiting:
            self._must_exit_by = now + _EXIT_SECONDS
            if not self._said_it_waits:
                self._said_it_waits = True
                self._journal.publish(e.Notice("The script has ended. Waiting for its threads and children."))

    def _expectations(self) -> Expectations:
        """Return what the watchdog may expect of a step's duration."""
        attempt = self._attempt
        timed = self._cpu_timed
        usual = Expectations(attempt.pace.seconds_per_step, bool(attempt.fit and attempt.fit.varying_shapes))
        if not self._assignment.race or timed is None or attempt.steps_done >= 2:
            return usual
        warm_up = timed.time - attempt.fit.time if attempt.fit else 0.0
        return replace(usual, racing_against=timed.seconds, warm_up_seconds=warm_up)

    def _stop(self, order: str = STOP) -> None:
        """Tell the worker to save and stop."""
        self._stop_sent = True
        self._worker.tell(order)

    def _kill(self) -> None:
        """Kill the worker and its children."""
        self._killed = True
        self._worker.kill()

    def _conclude(self) -> AttemptResult:
        """Work out how the attempt has ended, and diagnose its fault if it had one."""
        beat = self._worker.pulse.read()
        result = replace(self._result, last_step=beat.step)
        if self._job_ended is not None and self._job_ended.refusal is not None:
            self._worker.kill()  # Its children would go on writing.
            return AttemptResult(refusal=self._job_ended.refusal, last_step=beat.step)
        if self._job_ended is not None:
            # A script pauses as it would stop, but unasked.
            has_paused = self._assignment.pause_at is not None and self._assignment.job.kind.owns_its_process
            has_paused &= not (self._job_ended.again or self._stop_sent or self._interrupts.signal)
            result = replace(result, again=self._job_ended.again, paused=self._job_ended.paused or has_paused)
        if self._job_ended is not None and self._job_ended.finished:
            return AttemptResult(finished=True, last_step=beat.step)
        if result.fault is not None or self._job_ended is not None or (self._killed and result.error is None):
            return result
        if result.error is None and self._interrupts.signal is not None:
            return result
        status = self._worker.return_code
        importing = beat.activity is Activity.IMPORTING
        if (
            self._assignment.job.kind.owns_its_process
            and not importing
            and result.error is None
            and (status or 0) >= 0
        ):
            if status == 0:
                return AttemptResult(finished=True, last_step=beat.step)
            result = replace(result, own_exit_status=status)
        evidence = Evidence(
            log=self._log.tail,
            device="cpu" if self._attempt.plan.is_reference else "gpu",
            error=result.error,
            return_code=self._worker.return_code,
            step=beat.step,
            importing=importing,
            plugin_in_play=self._worker.early.load_plugin and bool(machine.plugins()),
            at_first_update=bool(self._attempt.fit)
            and not self._attempt.fit_ended
            and not self._attempt.steps_done,
            memory_share=self._usage.memory_share,
            memory_was_climbing=self._usage.memory_was_climbing,
        )
        return replace(result, fault=diagnose(evidence))
