"""The one rule of trust: which steps are verified, and so where a run may go on from.

Work on the GPU is unverified until a check of the same process has compared something, and has named that work. A
*doubt* is a reason why some work behind a state is not verified. It stays with that state for good.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from macml.callbacks import events as e
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.plan import Plan

Place = tuple[int, int]
"""The index of a fit call, and a step in it."""

NEVER_COMPARED = "some work on the GPU was never compared with the CPU"


@dataclass(frozen=True)
class CheckedWork:
    """The work behind a state that did not run on the CPU, and has passed its checks."""

    engines: frozenset[str] = frozenset()
    """Where it ran: "gpu" or "mlx"."""
    longest_stretch: int = 0
    """The most steps that lay between two of its checks."""

    def __or__(self, other: CheckedWork) -> CheckedWork:
        """Return the work of both together."""
        return CheckedWork(self.engines | other.engines, max(self.longest_stretch, other.longest_stretch))


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint's place in the run, and the doubts about the work that led to it."""

    place: Place
    doubts: tuple[str, ...] = ()
    is_final: bool = True
    """No rollback can reach it."""
    work: CheckedWork = CheckedWork()


@dataclass(frozen=True)
class Trust:
    """What the events so far say about which work and which checkpoints are verified."""

    saved: tuple[SavedCheckpoint, ...] = ()
    """The checkpoints that a run may go on from, oldest first."""
    awaiting: tuple[Place, ...] = ()
    """Those that join them if this process passes a check."""
    inherited: tuple[str, ...] = ()
    """The doubts of the checkpoint that the present state came from."""
    raised: tuple[str, ...] = ()
    """The doubts that this process has added."""
    failed_check: str | None = None
    """Why the latest check could not be made. A later one that passes makes up for it."""
    engine: str = "cpu"
    """What this process computes with: "cpu", "gpu" or "mlx"."""
    by_choice: bool = False
    refuted: bool = False
    unverified: frozenset[str] = frozenset()
    """The work that no check has covered since it last ran."""
    steps_awaiting: int = 0
    inherited_work: CheckedWork = CheckedWork()
    """That of the checkpoint that the present state came from. Work that a rollback has undone is not in it."""
    own_work: CheckedWork = CheckedWork()

    @property
    def on_gpu(self) -> bool:
        """Return whether this process needs checks. MLX does on whatever device, as it is trusted no more."""
        return self.engine != "cpu"

    @property
    def work(self) -> CheckedWork:
        """Return all the checked work behind the present state."""
        return self.inherited_work | self.own_work

    @property
    def longest_stretch(self) -> int:
        """Return the most steps behind the present state that the GPU has made between two checks."""
        return self.work.longest_stretch

    @property
    def doubts(self) -> tuple[str, ...]:
        """Return every reason why some work behind the present state is not verified."""
        found = (*self.inherited, *self.raised, *filter(None, [self.failed_check]))
        is_explained = self.raised or self.failed_check
        return tuple(
            dict.fromkeys(found if is_explained or not self.unverified else (*found, NEVER_COMPARED))
        )

    @property
    def verified(self) -> bool:
        """Return whether all the work behind the present state is verified."""
        return not self.doubts

    @property
    def start(self) -> Place:
        """Return the fit call and step at which the next attempt would begin, however this one ends."""
        usable = _usable(self)
        return usable[-1].place if usable else (0, 0)

    @property
    def committed(self) -> Place | None:
        """Return the place of the latest checkpoint that no rollback can reach, or None."""
        return next((one.place for one in reversed(self.saved) if one.is_final), None)

    @property
    def places(self) -> set[Place]:
        """Return the place of every checkpoint that may yet be needed."""
        return {*(one.place for one in self.saved), *self.awaiting}


def after(trust: Trust, event: e.Event) -> Trust:
    """Return the state of trust that follows from one more event."""
    match event:
        case e.AttemptStarted():
            return replace(_in_a_new_process(trust), engine=_engine_of(Plan(event.device, event.remedies)))
        case e.PlanApplied():
            return replace(trust, engine=_engine_of(Plan(event.device, event.remedies)))
        case e.FitStarted(resumable=True):
            return _back_to(trust, (event.fit, event.first_step))
        case e.PlanChanged():
            return _back_to(trust, (event.fit, event.from_step))
        case e.WorkBegan() if trust.on_gpu:
            return replace(trust, unverified=trust.unverified | {event.name})
        case e.StepsEnded() if trust.on_gpu:
            unverified = trust.unverified if event.watched else trust.unverified | {e.UNWATCHED}
            return replace(trust, unverified=unverified, steps_awaiting=trust.steps_awaiting + event.count)
        case e.ParityChecked():
            return _after_check(trust, event)
        case e.LeftUnchecked():
            return replace(
                trust, raised=(*trust.raised, event.reason), by_choice=trust.by_choice or event.by_choice
            )
        case e.FaultSeen(fault=fault) | e.AttemptEnded(fault=fault) if (
            fault and FAULTS[fault.kind].refutes_the_gpu
        ):
            return replace(trust, refuted=True, raised=(*trust.raised, fault.evidence))
        case e.CheckpointSaved() if event.trusted or trust.failed_check or not trust.on_gpu:
            return _with_checkpoints(replace(trust, awaiting=()), (event.fit, event.step))
        case e.CheckpointSaved():
            return replace(trust, awaiting=(*trust.awaiting[-1:], (event.fit, event.step)))
    return trust


def _engine_of(plan: Plan) -> str:
    """Return what computes the steps under a plan: "cpu", "gpu" or "mlx"."""
    return "mlx" if plan.engine == "mlx" else plan.device


def _after_check(trust: Trust, check: e.ParityChecked) -> Trust:
    """Return the trust after a check: the work that it covers is verified and, once none is left, so are the
    waiting checkpoints.
    """
    if check.not_checked is not None:
        return replace(trust, failed_check=f"a check failed to run ({check.not_checked})")
    if not check.compared:
        return trust
    stretch = trust.steps_awaiting if check.stretch is None else check.stretch
    trust = replace(
        trust,
        unverified=trust.unverified - set(check.covers),
        own_work=trust.own_work | CheckedWork(frozenset([trust.engine]) - {"cpu"}, stretch),
    )
    if trust.unverified:
        return trust
    return _with_checkpoints(
        replace(trust, steps_awaiting=0, failed_check=None, awaiting=()), *trust.awaiting
    )


def _usable(trust: Trust) -> tuple[SavedCheckpoint, ...]:
    """Return the checkpoints that a run may go on from.

    Work that could not be checked stands, unless this GPU has since been caught in a wrong result.
    """
    return tuple(one for one in trust.saved if one.is_final or not trust.refuted)


def _in_a_new_process(trust: Trust) -> Trust:
    """Return the trust with which a new worker starts: the usable checkpoints, and the doubts of the latest."""
    saved = _usable(trust)
    if not saved:
        return Trust()
    return Trust(saved, inherited=saved[-1].doubts, inherited_work=saved[-1].work)


def _back_to(trust: Trust, place: Place) -> Trust:
    """Return the trust after a rollback to `place`, which forgets every later checkpoint."""
    saved = tuple(one for one in trust.saved if one.place <= place)
    inherited = saved[-1].doubts if saved else ()
    if place[1] and place not in (one.place for one in saved):  # As format 1 did, after a crash.
        inherited += (NEVER_COMPARED,)
    return replace(
        trust,
        saved=saved,
        inherited=inherited,
        inherited_work=saved[-1].work if saved else CheckedWork(),
        awaiting=tuple(at for at in trust.awaiting if at <= place),
    )


def _with_checkpoints(trust: Trust, *places: Place) -> Trust:
    """Return the trust with checkpoints at these places added under the present doubts, and the needless
    older ones dropped.
    """
    doubts = trust.doubts
    saved = trust.saved
    # Checks that are off on purpose refute nothing, and neither does the CPU.
    is_final = not doubts or trust.by_choice or not trust.on_gpu
    for place in places:
        saved = (
            *(one for one in saved if one.place < place),
            SavedCheckpoint(place, doubts, is_final, trust.work),
        )
    # A damaged checkpoint gives way to the one before, and a script needs the last of each fit call.
    finals = [one for one in saved if one.is_final]
    last_of_fit = {one.place[0]: one for one in saved}
    kept = {*saved[-2:], *finals[-2:], *last_of_fit.values()}
    return replace(trust, saved=tuple(one for one in saved if one in kept))
