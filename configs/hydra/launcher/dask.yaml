# Trials on several machines. docs/sweeps.md says how to start them.
_target_: macml.runner.sweep.dask_launcher.DaskLauncher
address: tcp://127.0.0.1:8786
timeout: 30
