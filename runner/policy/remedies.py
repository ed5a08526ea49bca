"""Every remedy, and how users read and write it. `faults.py` offers them, and `worker/remedies/` applies them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.policy.plan import LAYER_SEPARATOR, RESTARTS, argument_of, name_of

WHOLE_JOB = ("model", "optimizer", "data", "batch_size")


@dataclass(frozen=True)
class Remedy:
    """How one remedy is announced and remembered, and where it can help."""

    announcement: str
    """`{}` stands for the argument, which follows the name after a colon."""
    traits: tuple[str, ...] = ()
    """Once it has cured a job, it is remembered for those that share these."""
    helps_on_cpu: bool = False
    helps_under_mlx: bool = False
    helps_under_torch: bool = False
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
    "pack_masks": Remedy(
        "Packing masked steps for the recurrent kernel", ("family",), patch="remedies.packed_masks"
    ),
    "legacy_optimizer": Remedy(
        "Switching to the legacy optimizer's fused update", ("optimizer",), patch="remedies.fused_updates"
    ),
    "pin_to_cpu": Remedy(
        "Moving {} to the CPU", ("family",), helps_under_torch=True, patch="remedies.pinning"
    ),
    "micro_batch": Remedy(
        "Splitting each batch into {} parts", WHOLE_JOB, helps_on_cpu=True, patch="remedies.micro_batch"
    ),
    "relax_gpu_timeout": Remedy(
        "Asking macOS to allow longer GPU work", helps_under_mlx=True, helps_under_torch=True
    ),
    "tuning_off": Remedy("Going on with Keras's own loop and layers", helps_on_cpu=True),
    "gpu_tuning": Remedy("Tuning the step for the GPU", patch="remedies.fused_updates"),
    "gpu_tuning_off": Remedy(
        "Going on with Keras's own updates, BatchNorm and single steps", ("family", "optimizer")
    ),
    "mlx": Remedy("Moving to MLX", ("family", "optimizer")),
    "cpu": Remedy("Moving to the CPU", ("family", "optimizer"), helps_under_mlx=True, helps_under_torch=True),
    "retry": Remedy(
        "Trying again in a fresh process", helps_on_cpu=True, helps_under_torch=True, helps_under_mlx=True
    ),
    "recycle": Remedy(
        "Starting a fresh process", helps_on_cpu=True, helps_under_torch=True, helps_under_mlx=True
    ),
}


HOW_TO_GET_MLX = "In macml-train's folder: pip install '.[mlx]'"


def announce(remedy: str) -> str:
    """Return the sentence that tells the user of a remedy, such as "Moving dense and dense_1 to the CPU"."""
    *first, last = argument_of(remedy).split(LAYER_SEPARATOR)
    if len(first) > 4:
        last = f"{len(first) - 2} more layers"
        first = first[:3]
    argument = f"{', '.join(first)} and {last}" if first else last
    return REMEDIES[name_of(remedy)].announcement.format(argument)


def parse_remedies(texts: Iterable[str]) -> tuple[str, ...]:
    """Check the entries of `fallback.start_with` and return them as remedies.

    Restarts pass and are dropped, so a summary's list can be pasted in.
    """
    return tuple(_parse_remedy(str(text)) for text in texts if text not in RESTARTS)


def _parse_remedy(text: str) -> str:
    """Check one remedy's name and argument, and return it with any default filled in, or raise BadInput."""
    name = name_of(text)
    argument = argument_of(text)
    if name not in REMEDIES:
        raise BadInput(f"fallback.start_with: {name} is not a remedy.{suggestion(name, REMEDIES)}")
    if name == "micro_batch":
        if argument and not (argument.isdecimal() and int(argument) >= 2):
            raise BadInput(f"fallback.start_with: {text} needs 2 or more parts, as in micro_batch:4.")
        return f"micro_batch:{argument or 2}"
    if name == "pin_to_cpu" and not argument:
        raise BadInput("fallback.start_with: pin_to_cpu needs layer names, as in pin_to_cpu:dense/dense_1.")
    if name != "pin_to_cpu" and argument:
        raise BadInput(f"fallback.start_with: {name} takes no argument. Remove ':{argument}'.")
    return text
