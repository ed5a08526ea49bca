"""The supervisor: start an attempt, watch it, diagnose its end, choose the next plan."""

from __future__ import annotations

import contextlib
import errno
import uuid
from dataclasses import replace
from pathlib import Path

from macml.callbacks import events as e
from macml.callbacks.events import Fault
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.policy import race
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.history import Attempt, History, Rules
from macml.runner.policy.ladder import Continue, Decision, GiveUp, next_plan
from macml.runner.policy.plan import MOVES, RESTARTS, Plan
from macml.runner.policy.remedies import HOW_TO_GET_MLX
from macml.runner.policy.stacks import HOW_TO_GET_TENSORFLOW
from macml.runner.records import checkpoint_files, file_names, remembered
from macml.runner.records.files import discard_partial
from macml.runner.records.job import Job
from macml.runner.records.protocol import Assignment, ScriptAttempt
from macml.runner.records.run_folder import holds_a_run, log_path
from macml.runner.supervisor.attempt_log import AttemptLog
from macml.runner.supervisor.in_process import run_in_process
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.supervisor.journal import Journal
from macml.runner.supervisor.journal_damage import JournalDamage
from macml.runner.supervisor.process import Workers
from macml.runner.supervisor.script_files import FileNotPutBack
from macml.runner.supervisor.script_run import ScriptRun
from macml.runner.supervisor.watch import AttemptResult, RunHooks, Watch


class Supervisor:
    """Runs the attempts of one command until the job finishes, is stopped or cannot be helped."""

    def __init__(
        self,
        job: Job,
        journal: Journal,
        workers: Workers,
        interrupts: Interrupts,
        pause_at: int | None = None,
        script: ScriptRun | None = None,
    ) -> None:
        """`script` is given for a job that runs the user's own code."""
        self._job = job
        self._journal = journal
        self._workers = workers
        self._interrupts = interrupts
        self._story = journal.story
        self._had_finished = journal.story.status == "finished"
        self._pause_at = pause_at
        self._script = script
        settings = job.settings
        restarts = job.settings.fallback.max_restarts
        self._rules = Rules(
            enabled=settings.fallback.enabled and not settings.debug,
            allow_cpu=settings.device != "gpu",
            race=settings.fallback.race,
            hang_limit_set=settings.monitor.hang_seconds is not None,
            memory_limit_set=settings.monitor.memory_limit_mb is not None,
            most_restarts=job.kind.most_restarts if restarts is None else restarts,
        )
        self._history: History = ()
        self._remedy: str | None = None
        self._move_is_unreviewed = False
        self._too_slow: GiveUp | None = None
        self.damage = JournalDamage(journal.folder, journal.story)
        self._new_logs: list[Path] = []
        self._set_aside: dict[Path, Path] = {}

    def announce(self) -> None:
        """Publish the start of the run, or of its resume."""
        before = self._story.started
        key = before.key if before else uuid.uuid4().hex
        self._journal.publish(e.RunStarted(key, self._job.name, machine.stack(), resumed=before is not None))

    def run(self, plan: Plan) -> None:
        """Run attempts from this plan on, and publish the end. Raises BadInput if a worker refuses a resumed job."""
        ended = self._run_attempts(plan)
        if self._journal.is_held and ended.exit_status == 2:
            self._leave_no_trace()
            if self._script is not None:
                self._script.files.close("finished" if self._had_finished else "failed")
            raise BadInput(self._journal.secrets.hide(ended.cause))
        if self._script is not None and holds_a_run(self._journal.folder):
            try:
                self._script.close(ended.status)
            except OSError as error:
                ended = e.RunEnded(
                    "failed", 1, f"The script's files cannot be put back: {error}. Fix that, and resume."
                )
        if ended.status == "finished":
            checkpoint_files.discard(self._journal.folder, lambda place: place < self._story.resume_point)
            checkpoint_files.discard_uncounted(self._journal.folder, lambda place: True)
        self._journal.publish(ended)

    def _leave_no_trace(self) -> None:
        """Delete this command's logs, and bring back the checkpoints that it had set aside."""
        for log in self._new_logs:
            log.unlink(missing_ok=True)
        for path, aside in self._set_aside.items():
            aside.replace(path)

    def _run_attempts(self, plan: Plan) -> e.RunEnded:
        """Start one attempt after another, each with the remedy for the last, and return how the run ends."""
        while True:
            result = self._attempt(plan)
            if not holds_a_run(folder := self._journal.folder):
                cause = f"The run folder {folder} was deleted or moved while the run was going."
                return e.RunEnded("failed", 1, f"{cause} If it was moved, resume it from its new location.")
            if result.finished:
                self._remember()
                return e.RunEnded("finished", 0)
            if (failure := self._full_disk(result)) is not None:
                return failure
            if result.refusal is not None:
                return self._stop_at_a_refusal(result.refusal)
            if result.paused and result.fault is None:
                self._remember()
                return e.RunEnded("paused", 0)
            if result.again and self._interrupts.signal is None:
                continue
            if result.fault is None:
                return e.RunEnded("interrupted", self._interrupts.exit_status)
            self._history += (self._as_history(result.fault, alive=result.decision is not None),)
            decision = result.decision or self._next_plan(self._history)
            if not isinstance(decision, Continue):
                return self._failure(result, result.fault, decision)
            plan = decision.plan
            self._remedy = decision.remedy
            self._announce_change(result.fault, decision)
            if self._interrupts.signal is not None:
                return e.RunEnded("interrupted", self._interrupts.exit_status)

    def _stop_at_a_refusal(self, reason: str) -> e.RunEnded:
        """End a script's run that cannot go on safely. After a fault that is a failure, and otherwise bad input."""
        if self._script is not None and not self._history:
            with contextlib.suppress(OSError):  # The next command finishes putting the files back.
                self._script.take_back_if_untrained()
        return e.RunEnded("failed", 1 if self._history else 2, reason)

    def _assignment(self, plan: Plan, script: ScriptAttempt) -> Assignment:
        """Build what the next worker is told."""
        story = self._story
        lasted = [one.ended - (one.first_step_at or one.ended) for one in story.attempts if one.fault]
        return Assignment(
            self._job,
            plan,
            str(self._journal.folder),
            # Sums on the CPU are exact across processes only at one thread count.
            threads=story.applied.threads if story.applied else machine.compute_threads(),
            after_fault=bool(lasted),
            race=self._rules.enabled
            and self._rules.race
            and self._rules.allow_cpu
            and not self._has_raced(plan),
            pause_at=self._pause_at,
            seconds_to_last_fault=lasted[-1] if lasted else 0.0,
            last_reported=(story.scored_fit, story.epochs - 1),
            script=script,
        )

    def _note_alive(self, *, for_the_last_time: bool = False) -> None:
        """Record until when the user's code may have written to its files."""
        if self._script is not None:
            self._script.files.note_alive(for_the_last_time=for_the_last_time)

    def _attempt(self, plan: Plan) -> AttemptResult:
        """Run one worker under the plan, and return how it ended."""
        story = self._story
        settings = self._job.settings
        number = len(story.attempts) + 1
        try:
            script = self._script.prepare_attempt() if self._script else ScriptAttempt()
        except FileNotPutBack as stop:
            return AttemptResult(refusal=str(stop))
        except OSError as error:
            self._journal.disk_error = error
            return AttemptResult()
        assignment = self._assignment(plan, script)
        restart = self._remedy if self._remedy in RESTARTS else None
        self._journal.publish(e.AttemptStarted(number, plan.device, plan.remedies, restart))
        for event in self.damage.recovered_events():
            self._journal.publish(event)
        self._set_uncounted_checkpoints_aside()
        self._move_is_unreviewed = self._remedy in MOVES
        self._too_slow = None
        if settings.debug:
            result = run_in_process(assignment, self._journal, self._interrupts)
        else:
            hooks = RunHooks(
                self._judge,
                self._review_move,
                lambda: self._workers.prepare(story.attempts[-1].plan),
                lambda: self._workers.prepare(plan.adding("cpu")),
                self._note_alive,
            )
            path = log_path(self._journal.folder, number)
            self._new_logs += [] if path.exists() else [path]
            try:
                log = AttemptLog(path, self._journal.secrets)
            except OSError as error:
                self._journal.disk_error = error
                return AttemptResult()
            with contextlib.closing(log), contextlib.ExitStack() as ending:
                worker = ending.enter_context(contextlib.closing(self._workers.take(assignment)))
                watch = Watch(worker, assignment, log, self._journal, self._interrupts, hooks)
                result = watch.until_the_end()
                if watch.worker_stays:
                    ending.pop_all()
                    self._workers.give_back(worker, assignment)
        self._note_alive(for_the_last_time=True)
        if result.finished and story.trust.unverified and settings.is_strict:
            evidence = f"the job ended before a check of {min(story.trust.unverified)}"
            result = AttemptResult(fault=Fault(e.FaultKind.UNCHECKED, evidence), last_step=result.last_step)
        if result.fault is not None and (fit := story.attempts[-1].fit) is not None:
            result = replace(result, fault=replace(result.fault, fit=fit.fit))
        self._journal.publish(e.AttemptEnded(number, result.last_step, result.fault))
        return result

    def _has_raced(self, plan: Plan) -> bool:
        """Return whether the devices have been timed since the last remedy that was meant to speed up the GPU."""
        timed = "mlx" if plan.engine == "mlx" else "cpu"
        return (
            self._remedy not in ("legacy_optimizer", "gpu_tuning_off")
            and (timed, "step") in self._story.timings
        )

    def _set_uncounted_checkpoints_aside(self) -> None:
        """Hide the checkpoints that were never verified, or that a dying worker never reported."""
        folder = self._journal.folder
        story = self._story
        self._set_aside |= checkpoint_files.set_aside(
            folder, lambda place: not story.trust.saved or place > story.resume_point
        )
        discard_partial(folder / file_names.MODEL)
        discard_partial(folder / file_names.CHECKPOINTS / "*")

    def _review_move(self) -> Fault | None:
        """Judge the pace after a move to another device, once it is known. Returns a fault if it is too slow."""
        attempt = self._story.attempts[-1]
        if not (self._move_is_unreviewed and attempt.pace.is_settled(race.SETTLED_AFTER_A_MOVE_SECONDS)):
            return None
        self._move_is_unreviewed = False
        limit = self._job.settings.fallback.max_slowdown
        pace = attempt.pace.seconds_per_step or 0.0
        finding, reason = race.review_move(self._history, pace, attempt.steps_left, limit, self._remedy or "")
        self._too_slow = GiveUp(reason) if reason else None
        if isinstance(finding, Fault):
            return finding
        self._journal.publish(finding)
        if race.is_long(attempt.steps_left, pace) and machine.could_have_mlx() and not self._story.uses_torch:
            self._journal.publish(e.Notice(f"With MLX, such a run may stay on the GPU. {HOW_TO_GET_MLX}"))
        return None

    def _judge(self, fault: Fault) -> Decision:
        """Decide what to do about a fault that a living worker has met."""
        return self._too_slow or self._next_plan((*self._history, self._as_history(fault, alive=True)))

    def _next_plan(self, history: History) -> Decision:
        """Ask the ladder what follows this history, given whether MLX could take over."""
        has_mlx = history[-1].plan.tensorflow_has_the_gpu and machine.mlx_has_a_gpu()
        return next_plan(history, replace(self._rules, has_mlx=has_mlx))

    def _as_history(self, fault: Fault, alive: bool) -> Attempt:
        """Describe the latest attempt and its fault for the ladder. `alive` says that its worker can still save."""
        attempt = self._story.attempts[-1]
        pace = attempt.pace.seconds_per_step
        can_save = alive and FAULTS[fault.kind].weights_are_sound
        past = Attempt(
            attempt.plan,
            fault,
            self._remedy,
            alive,
            first_step=attempt.first_step,
            steps_done=attempt.steps_done,
            steps_kept=attempt.steps_done if can_save else attempt.steps_kept,
            steps_left=None if attempt.fit and attempt.fit.fit else attempt.steps_left,
            # Its start and its steps: validation, user code and idle time would have passed on any device.
            seconds=(attempt.first_step_at or attempt.ended)
            - attempt.started
            + attempt.steps_done * (pace or 0.0),
            seconds_per_step=pace,
            cpu_seconds_per_step=self._story.cpu_seconds_per_step,
            mlx_seconds_per_step=self._story.timings.get(("mlx", "step")),
            under_torch=self._story.uses_torch,
        )
        if (fit := attempt.fit) is None:
            return past
        # Only a fit call is continued. Anything else would be done again, and leak again.
        outside = {"recycle": "No fit call was under way."} if attempt.fit_ended or not fit.resumable else {}
        return replace(
            past,
            batch_size=fit.batch_size,
            random_layers=fit.random_layers,
            unfit_remedies=fit.unfit_remedies | outside,
        )

    def _announce_change(self, fault: Fault, decision: Continue) -> None:
        """Publish the remedy that was chosen for a fault."""
        fit, step = self._story.resume_point
        remedies = () if decision.remedy is None else (decision.remedy,)
        replays = self._script is not None
        self._journal.publish(e.PlanChanged(fault, remedies, step, decision.taken_back, fit, replays))

    def _full_disk(self, result: AttemptResult) -> e.RunEnded | None:
        """Return the end of the run if the run folder can no longer be written to, or else None."""
        error = self._journal.disk_error
        if result.error is not None and result.error.origin == "disk":
            problem = result.error.message
        elif error is not None:
            problem = "the disk is full" if error.errno == errno.ENOSPC else str(error.strerror)
        else:
            return None
        place = self._story.resume_point
        is_there = place in checkpoint_files.on_disk(self._journal.folder)
        whole = f" The checkpoint at step {place[1]:,} is whole." if is_there else ""
        return e.RunEnded(
            "failed", 1, f"Cannot write to the run folder: {problem}.{whole} Make room, then resume."
        )

    def _failure(self, result: AttemptResult, fault: Fault, decision: Decision) -> e.RunEnded:
        """Build the end of a run that gives up, with a cause that says whose fault it is."""
        error = result.error
        if error is not None and error.origin == "input":
            return e.RunEnded("failed", 2, error.message)
        cause = f"{fault.evidence[:1].upper()}{fault.evidence[1:]}".rstrip(".") + "."
        if fault.kind is e.FaultKind.INSTALL and not machine.has_tensorflow():
            cause = f"TensorFlow is not installed. {cause} {HOW_TO_GET_TENSORFLOW}"
        elif fault.kind is e.FaultKind.INSTALL:
            cause = (
                f"TensorFlow cannot be imported. {cause} Install macml-train again in a fresh environment."
            )
        elif fault.kind is e.FaultKind.INTERNAL:
            cause = f"This is an error in macml-train's own code, and not in yours. {cause}"
        elif self._remedy == "cpu" and self._story.cpu_failed_the_same_way:
            where = f", at layer {fault.layers[0]}" if fault.layers else ""
            cause = f"The CPU fails the same way, so the cause is in the model or its data{where}. {cause}"
        if isinstance(decision, GiveUp) and decision.reason:
            cause += f" {decision.reason}"
        if error is None:
            return e.RunEnded("failed", result.own_exit_status or 1, cause)
        return e.RunEnded("failed", error.exit_status, cause, error.traceback)

    def _remember(self) -> None:
        """Store the remedies that cured this run, for later runs of the same model."""
        if self._job.settings.fallback.remember and self._history:
            remembered.learn(self._job, self._history, self._remedy, self._story.attempts[-1].plan)
