"""What to tell someone who has only a log: the remedies that the ladder would try, and the same by hand."""

from __future__ import annotations

from dataclasses import replace

from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy.history import Attempt, Rules
from macml.runner.policy.plan import Plan, name_of
from macml.runner.policy.remedies import LADDER

_ON_CPU = "tf.config.set_visible_devices([], 'GPU') keeps a script on the CPU."
_PIN = "build and call the layer under tf.device('/CPU:0')"

ADVICE = {
    Kind.XLA_UNSUPPORTED: "Metal has no XLA. Pass jit_compile=False to compile(), and on Keras 2 to the optimizer.",
    Kind.OPTIMIZER: "The optimizer's update is at fault. On Keras 2 use keras.optimizers.legacy; Keras 3 has none.",
    Kind.MISSING_KERNEL: f"The GPU has no kernel for this op and type. Cast to float32, or {_PIN}.",
    Kind.COLOCATION: f"An op must run beside variables that are on the GPU, and cannot. To free it, {_PIN}.",
    Kind.SPURIOUS_SHAPE: f"Metal is known to raise this for sound shapes. If the CPU does not, {_PIN}.",
    Kind.NATIVE_CRASH: f"Native code has crashed, often in the plugin. {_ON_CPU}",
    Kind.COMMAND_BUFFER: "Metal dropped work and went on, so the weights since this line may be ruined. Resume "
    "from before it, with a smaller batch.",
    Kind.HANG: f"The process is stuck. Random augmentation layers often hang Metal: {_PIN}.",
    Kind.LEAK: f"Memory grows without end, and only a fresh process gives it back. {_ON_CPU}",
    Kind.OUT_OF_MEMORY: "Memory ran out. Take a smaller batch. If it climbed for a long time first, it is a leak.",
    Kind.SLOW: f"Small and recurrent models are often faster on the CPU. {_ON_CPU}",
    Kind.WRONG_RESULT: f"The GPU's numbers differ from the CPU's. Set TURN_OFF_REMAPPER=1, or {_PIN}.",
    Kind.PLUGIN_LOAD: "tensorflow-metal does not match this TensorFlow. macml-doctor prints the pair to install.",
    Kind.INSTALL: "The installed packages do not fit each other or this chip. macml-doctor prints the fix.",
    Kind.USER_ERROR: "This is an error in the program or its data, and no known fault of the device.",
    Kind.HARMLESS: "These lines are printed by healthy runs too. They do not explain a failure.",
    Kind.UNKNOWN: "No known message is in this log. Hangs, leaks, slowness and wrong numbers print none: "
    "run the script with macml-run, which watches for them.",
}


def remedies_for(fault: Fault) -> list[str]:
    if fault.kind is Kind.UNKNOWN:
        return []
    # A log seldom names the layer or the step, so assume that a run would find what each remedy needs.
    in_update = fault.in_update or fault.kind is Kind.NATIVE_CRASH
    found = replace(fault, layers=fault.layers or ("layer",), in_update=in_update, began_fast=True)
    attempt = Attempt(Plan(), found, steps_kept=1, batch_size=32, random_layers=found.layers)
    offered = (rung((attempt,), Rules()) for rung in LADDER[fault.kind])
    return [name_of(remedy) for remedy in offered if remedy]
