"""A scripted worker that lives out one fate. It knows what no real one does: whether its weights are spoilt."""

import os
import signal

from macml.callbacks import events as e
from macml.runner.records import checkpoint_files

STEPS = 60
ENDS = ("finish", "os._exit", "crash", "hang", "leak", "supervisor killed", "interrupt")
SHAPES = ("graph", "burst", "eager ops", "a call outside any step")


def live(actor, on_gpu, wrong_from, end, at, check_every, checks, shapes, wrong_shape, knocked_out=None):
    """`wrong_from` and `at` count this process's steps. `checks` is "work", "raise" or "cannot".

    The steps take the `shapes` in turn, and only those of `wrong_shape` go wrong. No check covers `knocked_out`.
    """
    path = checkpoint_files.path_of(actor.folder, 0, actor.step)
    spoilt, is_wrong, ran = bool(actor.step and path.read_text()), False, set()

    def check():
        if not on_gpu:
            return True
        covers = tuple(ran - {knocked_out}) if checks == "work" else ()
        if is_wrong and wrong_shape in covers:
            actor.see("wrong_result", layers=("dense",))
        actor.link.send(
            e.ParityChecked(actor.step, 0.0, "it raised" if checks == "raise" else None, covers, covers)
        )
        ran.difference_update(covers)
        return checks != "raise"

    def save(trusted):
        path = checkpoint_files.path_of(actor.folder, 0, actor.step)
        path.parent.mkdir(exist_ok=True)
        path.write_text("spoilt" * spoilt)
        actor.link.send(e.CheckpointSaved(actor.step, 0.0, trusted))

    def obey():
        while not actor.link.told_to_stop:
            os.sched_yield()
        save(check())
        actor.link.leave(e.JobEnded(finished=False))

    if on_gpu and checks == "cannot":
        actor.link.send(e.LeftUnchecked("it has no graph"))
    for made in range(1, STEPS - actor.step + 1):
        shape = shapes[made % len(shapes)]
        is_wrong = on_gpu and wrong_from is not None and made >= wrong_from
        spoilt |= is_wrong and shape == wrong_shape
        ran.add(shape)
        actor.steps(1, work=shape)
        if made % check_every == 0:
            save(check())
        elif made % 4 == 0:
            save(not on_gpu)
        if made == at and end == "crash":
            os.abort()
        elif made == at and end == "hang":
            actor.freeze()
        elif made == at and end == "leak":
            actor.link.ask(e.FaultSeen(e.Fault(e.FaultKind.LEAK, "scripted")))
            if actor.link.told_to_stop:
                obey()
        elif made == at and end == "supervisor killed":
            actor.heard(f'"first":{actor.step - 1},')
            os.kill(os.getppid(), signal.SIGKILL)
            actor.freeze()
        elif made == at and end == "interrupt":
            actor.heard(f'"first":{actor.step - 1},')
            os.kill(os.getppid(), signal.SIGTERM)
            obey()
    (actor.folder / "result").write_text("spoilt" * spoilt)
    if end == "os._exit":  # With no last check.
        actor.link.leave(e.JobEnded(finished=True))
    save(check())
    actor.link.send(e.FitEnded(actor.step, {"loss": 0.0}))
    actor.link.leave(e.JobEnded(finished=True))
