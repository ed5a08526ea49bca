"""Every remedy. `faults.py` says which are offered for a fault, and their effects are in `worker/remedies/`."""

from __future__ import annotations

from dataclasses import dataclass

WHOLE_JOB = ("model", "optimizer", "data", "batch_size")


@dataclass(frozen=True)
class Remedy:
    announcement: str
    """`{}` stands for the argument, which follows the name after a colon."""
    traits: tuple[str, ...] = ()
    """Once it has cured a job, it is remembered for those that share these."""
    helps_on_cpu: bool = False
    helps_under_mlx: bool = False
    patch: str | None = None
    """The module by which it patches Keras. After an error of ours there, the remedy is taken back."""


REMEDIES = {
    "xla_off": Remedy("Turning XLA off", helps_on_cpu=True),
    "fusion_off": Remedy("Turning the plugin's graph fusions off"),
    "arithmetic_off": Remedy("Turning TensorFlow's arithmetic pass off", ("family",)),
    "folding_off": Remedy("Turning TensorFlow's constant folding off", ("family",)),
    "cudnn_off": Remedy(
        "Running recurrent layers without their cuDNN kernel", ("family",), patch="remedies.pinning"
    ),
    "legacy_optimizer": Remedy(
        "Switching to the legacy optimizer's fused update", ("optimizer",), patch="remedies.fused_updates"
    ),
    "pin_to_cpu": Remedy("Moving {} to the CPU", ("family",), patch="remedies.pinning"),
    "micro_batch": Remedy(
        "Splitting each batch into {} parts", WHOLE_JOB, helps_on_cpu=True, patch="remedies.micro_batch"
    ),
    "tuning_off": Remedy("Going on with Keras's own loop and layers", helps_on_cpu=True),
    "gpu_tuning": Remedy("Tuning the step for the GPU", patch="remedies.fused_updates"),
    "gpu_tuning_off": Remedy(
        "Going on with Keras's own updates, BatchNorm and single steps", ("family", "optimizer")
    ),
    "mlx": Remedy("Moving to MLX", ("family", "optimizer")),
    "cpu": Remedy("Moving to the CPU", ("family", "optimizer"), helps_under_mlx=True),
    "retry": Remedy("Trying again in a fresh process", helps_on_cpu=True, helps_under_mlx=True),
    "recycle": Remedy("Starting a fresh process", helps_on_cpu=True, helps_under_mlx=True),
}
