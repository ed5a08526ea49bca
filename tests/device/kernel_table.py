"""The GPU kernels that TensorFlow has, in the form of metal-kernels.tsv. As a program it prints them."""

import itertools
import sys

from device import METAL_TABLE

DEFINED_BY_METAL = "_FusedBatchMatMulV2"
"""TensorFlow alone has no such op, so the test device has no kernel for it."""


def _row(op, types, on_host):
    """Neither list has an order."""
    return "\t".join([op, *(",".join(sorted(part)) or "-" for part in (types, on_host))])


def recorded():
    rows = (line.split("\t") for line in METAL_TABLE.read_text().splitlines()[1:])
    return {_row(op, types.split(","), on_host.split(",")) for op, types, on_host in rows}


def registered():
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    def choices(constraint):
        return [f"{constraint.name}={tf.as_dtype(kind).name}" for kind in constraint.allowed_values.list.type]

    return {
        _row(kernel.op, types, kernel.host_memory_arg)
        for kernel in kernels.get_all_registered_kernels().kernel
        if kernel.device_type == "GPU"
        for types in itertools.product(*map(choices, kernel.constraint))
    }


if __name__ == "__main__":
    if "--without-plugins" in sys.argv:
        from macml.runner.worker.remedies.plugin_block import block_plugins

        block_plugins()
    print("\n".join(sorted(registered())))
