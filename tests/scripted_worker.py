"""A worker without TensorFlow. The job's arguments hold, for each attempt, the Python that it runs.

A config job has no place for that, so its script is in the variable SCRIPT, and reads `config` and `plan`.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
from pathlib import Path

from macml.callbacks import events as e
from macml.runner.records import checkpoint_files
from macml.runner.records.protocol import Activity
from macml.runner.worker.link import PipeLink

WORK = "train_step"
START = (
    f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); import scripted_worker as w; w.main()"
)


class Actor:
    def __init__(self, link, assignment):
        self.link, self.folder, self.scores = link, Path(assignment.folder), {}
        self.pause_at, self.on_gpu = assignment.pause_at, not assignment.plan.is_reference
        link.pulse.beat(Activity.USER_CODE)
        self.step = max((step for _, step in checkpoint_files.on_disk(self.folder)), default=0)
        link.send(
            e.PlanApplied(
                assignment.plan.device, assignment.plan.remedies, {"keras": "3.0"}, assignment.threads
            )
        )
        link.send(e.FitStarted(0, self.step, 100_000, 1, 100_000, 32))

    def steps(self, count, seconds=0.001, work=WORK):
        if work and self.on_gpu:
            self.link.send(e.WorkBegan(work))
        for _ in range(count):
            self.step += 1
            self.link.pulse.beat(Activity.STEP, self.step)
            metrics = {"loss": 1 / self.step}
            points = ((self.step, metrics),) if self.step % 10 == 0 else ()
            self.link.send(
                e.StepsEnded(self.step - 1, 1, seconds, metrics, points=points, watched=bool(work))
            )

    def epochs(self, count, loss_after):
        """Of ten steps each."""
        for epoch in range(self.step // 10, count):
            if epoch == self.pause_at:
                self.save()
                self.link.send(e.JobEnded(finished=False, paused=True))
                os._exit(0)
            self.steps(10)
            self.scores["val_loss"] = loss_after(epoch + 1)
            self.link.send(e.EpochEnded(epoch, self.step, self.scores))

    def save(self, trusted=True, report=True):
        path = checkpoint_files.path_of(self.folder, 0, self.step)
        path.parent.mkdir(exist_ok=True)
        path.touch()
        if trusted and report:
            self.link.send(e.ParityChecked(self.step, 0.0, covers=(WORK,), compared=("loss",)))
        if report:
            self.link.send(e.CheckpointSaved(self.step, 0.0, trusted))

    def see(self, kind, **facts):
        self.link.ask(e.FaultSeen(e.Fault(e.FaultKind(kind), f"scripted {kind}", **facts)))
        if self.link.told_to_stop:
            self.obey()

    def heard(self, name):
        """Wait until the supervisor has recorded such an event."""
        while name not in (self.folder / "events.jsonl").read_text():
            threading.Event().wait(0.01)

    def obey(self):
        while not self.link.told_to_stop:
            threading.Event().wait(0.01)
        self.save()
        self.link.send(e.JobEnded(finished=False))
        os._exit(0)

    def freeze(self):
        """In native code, holding the GIL."""
        (self.folder / "frozen").write_text(str(os.getpid()))
        while True:
            ctypes.PyDLL(None).sleep(1000)

    def finish(self):
        self.save()
        self.link.send(e.FitEnded(self.step, {"loss": 1 / max(1, self.step), **self.scores}))
        self.link.send(e.JobEnded(finished=True))

    def export(self):
        (self.folder / "model.keras").write_bytes(os.urandom(100_000))
        spec = [{"name": "x", "shape": [None, 8], "dtype": "float32"}]
        self.link.send(e.ModelExported({"inputs": spec, "outputs": spec}))

    def fail(self, message, origin="python"):
        self.link.leave(e.ErrorRaised(origin, message))


def main():
    _, orders, events, _, pulse, tracebacks = map(int, sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.register(signal.SIGUSR2, file=tracebacks)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGUSR2})
    link = PipeLink(orders, events, pulse)
    assignment = link.assignment()
    actor = Actor(link, assignment)
    config = assignment.job.arguments
    scripts = config.get("scripts") or [os.environ["SCRIPT"]]
    number = len(list((actor.folder / "logs").iterdir()))
    names = {name: getattr(actor, name) for name in dir(actor)} | {"os": os, "signal": signal, "e": e}
    names |= {"config": config, "plan": assignment.plan, "attempt": number, "actor": actor}
    exec(scripts[min(number, len(scripts)) - 1], names)
    actor.finish()
