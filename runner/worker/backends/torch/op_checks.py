"""Runs single ops on the GPU, compares them with the CPU, and mends or reports those that are wrong.

An op is compared before its result is used. So one that is wrong the first time that it meets a signature has spoilt
nothing: it gets the CPU's result, and is pinned to the CPU. One that is wrong at a signature with which it has run
before may have spoilt earlier steps. That is a fault, and the run goes back to its last verified checkpoint.
"""

from __future__ import annotations

import time
from typing import Any

import torch

from macml.callbacks.comparing.checker import gist_of
from macml.callbacks.events import Fault, FaultKind, WorkBegan
from macml.runner.policy import signatures
from macml.runner.policy.plan import pin
from macml.runner.records.protocol import Activity
from macml.runner.worker.backends.torch.agreement import find_difference
from macml.runner.worker.backends.torch.copied_call import CopiedCall, Outcome
from macml.runner.worker.backends.torch.cpu_references import NotComparable
from macml.runner.worker.backends.torch.kept_calls import KeptCalls
from macml.runner.worker.backends.torch.op_facts import Arguments, OpFacts
from macml.runner.worker.backends.torch.pins import Pins
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.checks import EAGER

PART_OF_THE_TIME = 0.4
"""Of the time that samples and checks get under TensorFlow. Here every sample holds the step up, so both get less."""
_MISSING = frozenset([FaultKind.MISSING_KERNEL])


class TorchOpChecks:
    """The comparisons of one attempt's ops."""

    def __init__(self, guard: Guard) -> None:
        self.pins = Pins()
        self.unchecked: set[OpFacts] = set()
        """The ops that have run on the GPU since the last check."""
        self.mended_faults: list[Fault] = []
        """What was wrong with each op that has been pinned in time."""
        self.gpu_seconds = 0.0
        self.cpu_seconds = 0.0
        """What each device took for the call that was compared last."""
        self._guard = guard
        self._pulse = guard.link.pulse
        self._kept = KeptCalls()

    def note_run(self, ops: set[OpFacts]) -> None:
        """Record that these ops are about to run on the GPU, and so need a check."""
        if ops and not self.unchecked:
            self._guard.report(WorkBegan(EAGER))
        self.unchecked |= ops

    def run(self, facts: OpFacts, arguments: Arguments, activity: Activity) -> Any:
        """Run an op on the GPU under the watchdog, or on the CPU if the GPU lacks it, and return its result."""
        before = self._pulse.read().activity
        self._pulse.beat(activity)
        try:
            return facts.call(arguments)
        except (RuntimeError, TypeError) as error:
            if not self._can_stand_in(facts, arguments, error):
                raise
            self._pin(facts, Fault(FaultKind.MISSING_KERNEL, f"the GPU has no kernel for {facts.name}"))
            return facts.call(arguments)
        finally:
            self._pulse.beat(before)

    def run_and_compare(self, facts: OpFacts, arguments: Arguments, signature: int, *, is_first: bool) -> Any:
        """Run an op on the GPU and on the CPU, and return the GPU's result unless that is wrong.

        `is_first` says that no result has been used yet which the op gave at this signature.
        """
        before = self._pulse.read().activity
        activity = Activity.FIRST_STEP if is_first else Activity.STEP
        self._pulse.beat(activity)  # Copying the arguments waits for all the work before it.
        try:
            call = self._copy_call(facts, arguments)
            began = time.perf_counter()
            on_gpu = Outcome(facts, self.run(facts, arguments, activity), arguments)
            torch.mps.synchronize()
            self.gpu_seconds = time.perf_counter() - began
            self.cpu_seconds = 0.0
            if call is None or facts in self.pins.ops or (judged := self._judge(call, on_gpu)) is None:
                return on_gpu.result
            on_cpu, difference = judged
            if difference is None:
                self._kept.add(signature, call)
                self.note_run({facts})
                return on_gpu.result
            self._answer_wrong_result(facts, difference, is_first=is_first)
            return on_cpu.hand_over(arguments)
        finally:
            self._pulse.beat(before)

    def check_kept_calls(self) -> list[str]:
        """Run the kept calls of every unchecked op again on both devices, and return the names of those that agreed."""
        began = time.monotonic()
        ops = sorted(self.unchecked, key=lambda facts: facts.name)
        self.unchecked = set()
        agreed = []
        for facts in ops:
            # A pinned op was checked in this way just before it was pinned.
            difference = None if facts in self.pins.ops else self._find_lasting_difference(facts)
            if difference is None:
                agreed.append(facts.name)
            else:
                self._report_fault(facts, difference)
        self._guard.checks.comparisons.checker.add_cost((time.monotonic() - began) / PART_OF_THE_TIME)
        return agreed

    def _copy_call(self, facts: OpFacts, arguments: Arguments) -> CopiedCall | None:
        """Return a call with its arguments copied to the CPU, or report that it goes unchecked and return None."""
        try:
            return CopiedCall(facts, arguments)
        except Exception as error:  # The op itself may yet succeed, and our check must not be what fails it.
            self._report_unchecked(facts, error)
            return None

    def _report_unchecked(self, facts: OpFacts, error: Exception) -> None:
        """Report that an op's work on the GPU is unverified, because comparing it has raised this error."""
        self._guard.report_unchecked(f"the op {facts.name} cannot be run on both devices: {gist_of(error)}")

    def _judge(self, call: CopiedCall, on_gpu: Outcome) -> tuple[Outcome, str | None] | None:
        """Return the CPU's outcome of a call and how the GPU's differs, or None if the two cannot be compared."""
        self._pulse.beat(Activity.USER_CODE)
        try:
            began = time.perf_counter()
            on_cpu = call.run_on_cpu()
            self.cpu_seconds = time.perf_counter() - began
            return on_cpu, find_difference(call, on_gpu, on_cpu)
        except NotComparable:
            return None
        except Exception as error:
            # The CPU may refuse what the GPU lets pass, such as a label outside the classes. A run there then says so.
            self._report_unchecked(call.facts, error)
            return None

    def _find_lasting_difference(self, facts: OpFacts) -> str | None:
        """Run the kept calls of an op again, and say how the first that is wrong now differs, or return None."""
        for call in self._kept.of(facts):
            self._pulse.beat(Activity.STEP)
            try:
                on_gpu = call.run_on_gpu()
                torch.mps.synchronize()
            except Exception as error:
                self._report_unchecked(facts, error)
                return None
            judged = self._judge(call, on_gpu)
            if judged is not None and judged[1] is not None:
                return judged[1]
        return None

    def _answer_wrong_result(self, facts: OpFacts, difference: str, *, is_first: bool) -> None:
        """Pin an op whose wrong result was its first, and report a fault for any other."""
        may_pin = self._guard.settings.fallback.enabled and self.pins.can_pin(facts)
        # It may have turned wrong at its older signatures too, and only happen to be noticed at a new one.
        if is_first and may_pin and self._find_lasting_difference(facts) is None:
            self._pin(
                facts, Fault(FaultKind.WRONG_RESULT, f"the GPU computes {facts.name} wrongly: {difference}")
            )
        else:
            self._report_fault(facts, difference)

    def _can_stand_in(self, facts: OpFacts, arguments: Arguments, error: Exception) -> bool:
        """Return whether an error says that the GPU lacks an op, and the CPU can compute this call in its place."""
        is_missing = isinstance(error, NotImplementedError) or signatures.find(str(error), among=_MISSING)
        may_pin = self._guard.settings.fallback.enabled and self.pins.can_pin(facts)
        if not (is_missing and may_pin) or facts in self.pins.ops:
            return False
        try:
            with torch.random.fork_rng(devices=[], device_type="cpu"):
                results = CopiedCall(facts, arguments).run_on_cpu().results
        except Exception:  # The call itself is at fault, so the GPU's error stands.
            return False
        return not any(getattr(one, "dtype", None) in (torch.float64, torch.complex128) for one in results)

    def _pin(self, facts: OpFacts, fault: Fault) -> None:
        """Run an op on the CPU from now on, in this process and in the run's later ones, and say why."""
        self.pins.add(facts)
        self.mended_faults.append(fault)
        cause = fault.evidence[0].upper() + fault.evidence[1:]
        self._guard.say_once(f"{cause}. That op runs on the CPU from here on, and no step is lost.")
        self._guard.change_plan(self._guard.plan.adding(pin([facts.name])))

    def _report_fault(self, facts: OpFacts, difference: str) -> None:
        """Report a wrong result that may have spoilt earlier work. The attempt usually ends here."""
        to_pin = (facts.name,) if self.pins.can_pin(facts) else ()
        evidence = f"{facts.name} is wrong on the GPU: {difference}"
        self._guard.checks.comparisons.report_fault(
            Fault(FaultKind.WRONG_RESULT, evidence, op=facts.name, layers=to_pin)
        )
