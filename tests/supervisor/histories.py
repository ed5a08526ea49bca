"""A scripted worker that lives out one fate. It knows what no real one does: whether its weights are spoilt."""

import os
import signal

from macml.callbacks import events as e
from macml.runner.records import checkpoint_files

STEPS = 60
ENDS = ("finish", "crash", "hang", "leak", "supervisor killed", "interrupt")


def live(actor, on_gpu, wrong_from, end, at, check_every, checks):
    """`wrong_from` and `at` count this process's steps. `checks` is "work", "raise" or "cannot"."""
    path = checkpoint_files.path_of(actor.folder, 0, actor.step)
    spoilt, is_wrong = bool(actor.step and path.read_text()), False

    def check():
        if not on_gpu:
            return True
        if checks == "work" and is_wrong:
            actor.see("wrong_result", layers=("dense",))
        actor.link.send(e.ParityChecked(actor.step, 0.0, "it raised" if checks == "raise" else None))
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
        is_wrong = on_gpu and wrong_from is not None and made >= wrong_from
        spoilt |= is_wrong
        actor.steps(1)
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
    save(check())
    (actor.folder / "result").write_text("spoilt" * spoilt)
    actor.link.send(e.FitEnded(actor.step, {"loss": 0.0}))
    actor.link.leave(e.JobEnded(finished=True))
