"""A guard over engines made of NumPy, so that its decisions can be tested without TensorFlow."""

import contextlib
from types import SimpleNamespace

import numpy as np

from macml.callbacks import events as e
from macml.callbacks.engine import TrialResult, Value
from macml.runner.policy.plan import Plan
from macml.runner.policy.trust import Trust, after
from macml.runner.records.job import Job, Settings
from macml.runner.records.protocol import Pulse
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.ledger import Call


class RecordingLink:
    told_to_stop = False

    def __init__(self):
        self.events = []
        self.pulse = Pulse()
        self.send = self.ask = self.events.append

    def of_kind(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def faults(self):
        return [event.fault.kind.value for event in self.of_kind(e.FaultSeen)]

    @property
    def evidence(self):
        return [event.fault.evidence for event in self.of_kind(e.FaultSeen)]

    @property
    def trust(self):
        trust = after(Trust(), e.AttemptStarted(1, "gpu", ()))
        for event in self.events:
            trust = after(trust, event)
        return trust


class LinearEngine:
    """The gradient of a linear model. `spoil(batch)` says by what factor this device is off, or raises."""

    def __init__(self, name="gpu"):
        self.name = name
        self.spoil = lambda batch: 1.0
        self.rows_tried = []
        self.cpu = self if name == "cpu" else LinearEngine("cpu")

    def read(self, batch):
        return {0: Value(np.arange(1.0, 4.0), "kernel", is_weight=True)}

    def trial(self, batch, state, gradients=()):
        self.rows_tried.append(len(batch))
        answers = batch @ state[0].array * self.spoil(batch)
        return TrialResult([answers], [batch.T @ answers], {}, ["of kernel"])

    def reference(self, batch):
        return self.cpu

    def diagnose(self, fault, differing):
        return fault


class Ignoring:
    def __getattr__(self, name):
        return lambda *args, **kwargs: None


class FakeBackend(Ignoring):
    has_unchecked_ops = False
    watches_ops = True
    memory = Ignoring()
    unwatched = running_step = contextlib.nullcontext

    def widen_blame(self, fault):
        return fault

    def create_pace_monitor(self, started):
        return Ignoring()


def make_guard(folder, **config):
    job = Job("train", {}, "a job", Settings.from_config(config))
    facts = {"after_fault": False, "seconds_to_last_fault": 0.0, "race": False, "threads": 1}
    guard = Guard(RecordingLink(), SimpleNamespace(job=job, folder=folder, plan=Plan("gpu"), **facts))
    guard._backend = FakeBackend()  # `attach` would also check at the exit of pytest.
    guard.checks.add_watcher(guard.backend)
    return guard


def register(guard, engine, rows=4):
    batch = np.random.default_rng(rows).random((rows, 3))
    return guard.checks.register_step(Call(engine, batch), [batch])
