"""Lists the tensors that cross between the host and a GPU with Metal's kernels, in a training step of a shipped job.

python benchmarks/crossings.py [JOB ...]
"""

import collections
import os
import re
import subprocess
import sys

from workbench import harness, scratch

if "TEST_DEVICE_STATE" not in os.environ:
    with scratch() as root:
        line = [sys.executable, *sys.argv]
        sys.exit(subprocess.call(line, env=harness.environment(root, {"metal": True})))

import tensorflow as tf
from models.shipped import assembled_as_on_a_mac
from tensorflow.python.eager import context


def crossings(graphs):
    for graph in graphs:
        nodes = {node.name: node for node in graph.node}
        for node in graph.node:
            if node.op == "_Send":  # One from host memory is a _HostSend.
                source = nodes[node.input[0].lstrip("^").partition(":")[0]]
                if "GPU" in node.device:
                    yield "to the host", source
            elif node.op == "_Recv" and "GPU" in node.device:
                yield "to the GPU", node


def describe(node):
    name = node.attr["tensor_name"].s.decode() if node.op == "_Recv" else f"{node.op} {node.name}"
    return re.sub(r"edge_\d+_|StatefulPartitionedCall/|_\d+", "", name)[-130:]


for name, parts in assembled_as_on_a_mac(sys.argv[1:]):
    batch = next(iter(parts.train.dataset(0)))
    context.enable_run_metadata()
    tf.function(parts.model.train_step)(batch)
    metadata = context.context().export_run_metadata()
    found = crossings(metadata.function_graphs[-1].partition_graphs)
    print(name)
    for (way, what), count in sorted(
        collections.Counter((way, describe(node)) for way, node in found).items()
    ):
        print(f"  {count:3} {way}: {what}")
