"""One row for each kind of fault: where it shows, what it spoils, what to try and what to say."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy.remedies import REMEDIES, WHOLE_JOB
from macml.runner.policy.rungs import (
    CPU,
    CUDNN_OFF_IF_RECURRENT,
    LEGACY_IF_IN_UPDATE,
    PLACEMENT,
    RELAX_IF_TIMED_OUT,
    UNFUSE,
    UNFUSE_IF_BLAMED,
    Rung,
    cpu_if_faster,
    micro_batch,
    mlx,
    offer,
    pin_layers,
    recycle,
    retry,
    unless,
)


class Shows(enum.Flag):
    """Where a message of `signatures.py` counts as evidence of the kind. In a pasted log, any does."""

    NOWHERE = 0
    GPU_ERROR = enum.auto()
    CPU_ERROR = enum.auto()
    LAST_WORDS = enum.auto()
    """In the log of a worker that has died."""
    IMPORT = enum.auto()
    LIVE_LOG = enum.auto()
    """In the log of a worker that goes on as if nothing had happened."""


class Recurs(enum.Enum):
    """Whether the next run would meet it too. That decides if a remedy is remembered, and for how long."""

    SURELY = enum.auto()
    LIKELY = enum.auto()
    WITH_THE_LOAD = enum.auto()
    """It rests on timing or on free memory."""
    BY_CHANCE = enum.auto()
    """The same work may pass in a fresh process."""
    NOT_KNOWN = enum.auto()
    """Nothing is remembered of it."""


@dataclass(frozen=True)
class Row:
    """All that the policy knows about one kind of fault."""

    ladder: tuple[Rung, ...]
    """The remedies to try, cheapest first. With none, the run fails."""
    advice: str
    """What to tell someone who has only a log, and no supervisor."""
    headline: str | None = None
    """How the fault is announced. With none, the evidence speaks for itself."""
    shows: Shows = Shows.NOWHERE
    recurs: Recurs = Recurs.LIKELY
    weights_are_sound: bool = False
    """A worker that still answers may save before it stops."""
    refutes_the_gpu: bool = False
    """What this GPU computed since its last passed check is computed again."""
    may_be_the_users: bool = False
    """It counts as the user's own error if the CPU then fails in the same way."""
    is_an_estimate: bool = False
    """It ends a run only past a limit that the user has set."""
    names_an_op: bool = False
    cpu_traits: tuple[str, ...] = REMEDIES["cpu"].traits
    """A move to MLX or the CPU is remembered for the jobs that share these."""


HOW_TO_REPORT = (
    "Please send the traceback and the output of `macml-doctor --no-probe` to macml-train's maintainers."
)
_ON_CPU = "tf.config.set_visible_devices([], 'GPU') keeps a script on the CPU."
_PIN = "build and call the layer under tf.device('/CPU:0')"

FAULTS = {
    Kind.XLA_UNSUPPORTED: Row(
        (offer("xla_off"), mlx, CPU),
        "Metal has no XLA. Pass jit_compile=False to compile(), and on Keras 2 to the optimizer.",
        "the device cannot run XLA",
        Shows.GPU_ERROR | Shows.CPU_ERROR,
        Recurs.SURELY,
    ),
    Kind.OPTIMIZER: Row(
        (UNFUSE, offer("legacy_optimizer"), mlx, CPU),
        "The optimizer's update is at fault. On Keras 2 use keras.optimizers.legacy; Keras 3 has none.",
        "the optimizer's update failed on the GPU",
        may_be_the_users=True,
    ),
    Kind.MISSING_KERNEL: Row(
        PLACEMENT,
        f"The GPU has no kernel for this op and type. Cast to float32, or {_PIN}.",
        "the GPU has no kernel for an op",
        Shows.GPU_ERROR,
        Recurs.SURELY,
        names_an_op=True,
    ),
    Kind.COLOCATION: Row(
        PLACEMENT,
        f"An op must run beside variables that are on the GPU, and cannot. To free it, {_PIN}.",
        "an op cannot be placed on the GPU with its variables",
        Shows.GPU_ERROR,
        Recurs.SURELY,
        names_an_op=True,
    ),
    Kind.SPURIOUS_SHAPE: Row(
        (
            UNFUSE_IF_BLAMED,
            unless(lambda fault: fault.in_update, pin_layers),
            LEGACY_IF_IN_UPDATE,
            UNFUSE,
            mlx,
            CPU,
        ),
        f"Metal is known to raise this for sound shapes. If the CPU does not, {_PIN}.",
        "the GPU raised a shape error",
        Shows.GPU_ERROR,
        may_be_the_users=True,
    ),
    Kind.NATIVE_CRASH: Row(
        (retry, UNFUSE, LEGACY_IF_IN_UPDATE, mlx, CPU),
        f"Native code has crashed, often in the plugin. {_ON_CPU}",
        "the worker crashed",
        Shows.LAST_WORDS,
        Recurs.BY_CHANCE,
    ),
    Kind.COMMAND_BUFFER: Row(
        (RELAX_IF_TIMED_OUT, retry, micro_batch, UNFUSE, mlx, CPU),
        "Metal dropped work and went on, so the weights since this line may be ruined. Resume from before it, "
        "with a smaller batch.",
        "Metal reported a failed command buffer, so the latest weights cannot be trusted",
        Shows.GPU_ERROR | Shows.LAST_WORDS | Shows.LIVE_LOG,
        Recurs.BY_CHANCE,
    ),
    Kind.HANG: Row(
        (pin_layers, retry, UNFUSE, mlx, CPU),
        f"The process is stuck. Random augmentation layers often hang Metal: {_PIN}.",
        recurs=Recurs.BY_CHANCE,
        is_an_estimate=True,
    ),
    Kind.LEAK: Row(
        (recycle, mlx, CPU),
        f"Memory grows without end, and only a fresh process gives it back. {_ON_CPU}",
        "memory is leaking",
        recurs=Recurs.WITH_THE_LOAD,
        weights_are_sound=True,
        is_an_estimate=True,
        cpu_traits=WHOLE_JOB,
    ),
    Kind.OUT_OF_MEMORY: Row(
        (micro_batch, mlx, CPU),
        "Memory ran out. Take a smaller batch. If it climbed for a long time first, it is a leak.",
        "memory ran out",
        Shows.GPU_ERROR | Shows.CPU_ERROR | Shows.LAST_WORDS,
        Recurs.WITH_THE_LOAD,
        weights_are_sound=True,
        cpu_traits=WHOLE_JOB,
    ),
    Kind.SLOW: Row(
        (recycle, UNFUSE_IF_BLAMED, LEGACY_IF_IN_UPDATE, mlx, cpu_if_faster),
        f"Small and recurrent models are often faster on the CPU. {_ON_CPU}",
        recurs=Recurs.WITH_THE_LOAD,
        weights_are_sound=True,
        is_an_estimate=True,
        cpu_traits=WHOLE_JOB,
    ),
    Kind.WRONG_RESULT: Row(
        (
            unless(lambda fault: fault.diverged or fault.op is not None, offer("fusion_off")),
            UNFUSE_IF_BLAMED,
            CUDNN_OFF_IF_RECURRENT,
            pin_layers,
            unless(lambda fault: fault.diverged, UNFUSE),
            mlx,
            CPU,
        ),
        f"The GPU's numbers differ from the CPU's. Set TURN_OFF_REMAPPER=1, or {_PIN}.",
        "the GPU's numbers are wrong",
        refutes_the_gpu=True,
    ),
    Kind.PLUGIN_LOAD: Row(
        (mlx, CPU),
        "tensorflow-metal does not match this TensorFlow. macml-doctor prints the pair to install.",
        "the GPU plugin cannot be loaded",
        Shows.IMPORT,
        Recurs.SURELY,
        cpu_traits=(),
    ),
    Kind.INSTALL: Row(
        (),
        "The installed packages do not fit each other or this chip. macml-doctor prints the fix.",
        shows=Shows.IMPORT,
    ),
    Kind.INTERNAL: Row(
        (offer("tuning_off", lambda last: (last.fault.patch or "").startswith("tuning.")), mlx, CPU),
        HOW_TO_REPORT,
        "macml-train has an error in its own code",
        recurs=Recurs.NOT_KNOWN,
    ),
    Kind.UNCHECKED: Row(
        (CPU,),
        "What cannot be compared with the CPU runs on the CPU, which may be much slower. "
        "fallback.strict=false leaves it on the GPU, unverified.",
        "some work on the GPU cannot be checked",
        recurs=Recurs.NOT_KNOWN,
        refutes_the_gpu=True,
    ),
    Kind.UNPORTABLE: Row(
        (CPU,),
        "Only a model that is written with Keras 3's own layers and keras.ops can run under MLX.",
        recurs=Recurs.SURELY,
    ),
    Kind.USER_ERROR: Row(
        (), "This is an error in the program or its data, and no known fault of the device."
    ),
    Kind.HARMLESS: Row(
        (),
        "These lines are printed by healthy runs too. They do not explain a failure.",
        shows=Shows.LIVE_LOG,
    ),
    Kind.UNKNOWN: Row(
        (UNFUSE, mlx, CPU),
        "No known message is in this log. Hangs, leaks, slowness and wrong numbers print none: "
        "run the script with macml-run, which watches for them.",
        "an op failed on the GPU",
        may_be_the_users=True,
    ),
}


def shown_in(place: Shows) -> frozenset[Kind]:
    """Return the kinds of fault whose messages count as evidence when they appear in this place."""
    return frozenset(kind for kind, row in FAULTS.items() if place in row.shows)
