"""Where a training step on the CPU spends its time, by kind of op, as a worker runs it."""

import os
import sys
from collections import Counter

from speed.measuring import timed
from workbench import scratch

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import numpy as np
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from macml.callbacks.comparing import gradient_marks
from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.models import recurrent, resnet
from macml.runner.worker.backends.tensorflow.bursts import Bursts
from macml.runner.worker.remedies import rewrites
from macml.runner.worker.remedies.tuning import fused_batch_norm

JOBS = {
    "resnet": (resnet.build, (32, 32, 3), 128, 8, lambda: keras.optimizers.SGD(0.02, 0.9, nesterov=True)),
    "lstm": (recurrent.build, (24, 4), 32, 100, keras.optimizers.Adam),
}


def bursts(build, shape, batch_size, steps, optimizer):
    rows = batch_size * steps
    x, y = np.random.default_rng(0).random((rows, *shape), "float32"), np.arange(rows, dtype="int32") % 10
    model = build(shape, 10, statistics={"mean": 0.5, "variance": 0.1})
    model.compile(optimizer(), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return Bursts(model, ArrayBatches((x, y), np.arange(rows), batch_size, shuffle=True), training=True)


def ops_of(work):
    """The time in each kind of op, summed over threads. The profiler leaves out the very cheapest."""
    with scratch() as folder:
        with tf.profiler.experimental.Profile(str(folder)):
            work()
        space = XSpace.FromString(next(folder.rglob("*.xplane.pb")).read_bytes())
    times = Counter()
    for plane in space.planes:
        for event in (event for line in plane.lines for event in line.events):
            node, _, kind = plane.event_metadata[event.metadata_id].name.partition(":")
            if "/" in node and kind.isidentifier():
                times[kind.removeprefix("_Mkl").removeprefix("Native")] += event.duration_ps
    return times


def seconds_of(work):
    work()
    return timed(work)()


def profile(name):
    loop, steps = bursts(*JOBS[name]), JOBS[name][3]
    seconds = seconds_of(lambda: loop.run(0, 0, steps))
    times = ops_of(lambda: loop.run(0, 0, steps))
    print(f"{name}: {1000 * seconds / steps:.3g} ms a step")
    for kind, spent in times.most_common(10):
        print(f"  {spent / times.total():6.1%}  {kind}")


fused_batch_norm.install()
gradient_marks.install()
rewrites.install()
for job in sys.argv[1:] or JOBS:
    profile(job)
square = tf.random.uniform((4096, 4096))
print(f"one large matrix product: {2 * 4096**3 / 1e9 / seconds_of(lambda: square @ square):.0f} GFLOP/s")
