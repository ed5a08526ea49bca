"""Hides tensorflow-metal and MLX's GPU, so that the tests meet the same machine on a Mac as anywhere else."""

import importlib.metadata
import os
import sys

_version = importlib.metadata.version


def version(package):
    if package == "tensorflow-metal":
        raise importlib.metadata.PackageNotFoundError(package)
    return _version(package)


importlib.metadata.version = version

if "TEST_DEVICE_STATE" not in os.environ:
    from macml.runner import machine
    from macml.runner.worker.remedies.plugin_block import block_plugins

    block_plugins()
    machine.mlx_has_a_gpu = lambda: False
    _plugins = machine.plugins
    machine.plugins = lambda: [path for path in _plugins() if not path.is_relative_to(sys.prefix)]
