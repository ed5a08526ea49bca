import signal

import pytest

from macml.callbacks.events import ErrorRaised, Fault
from macml.runner.policy.diagnosis import Evidence, diagnose

BANNER = (
    "2025-03-01 09:00:00.1: I metal_plugin/src/device/metal_device.cc:1154] Metal device set to: Apple M3\n"
    "2025-03-01 09:00:01.2: I custom_graph_optimizer_registry.cc:117] Plugin optimizer for device_type GPU is enabled.\n"
)

LOGS = {
    "xla_unsupported": [
        "OP_REQUIRES failed at xla_ops.cc:574 : NOT_FOUND: could not find registered platform with id: 0x13a0c1",
        "UnimplementedError: Could not find compiler for platform METAL",
        "Trying to access resource Variable/0 located in device /device:CPU:0 from device /device:GPU:0\n"
        " Cf. https://www.tensorflow.org/xla/known_issues#tfvariable_on_a_different_device",
    ],
    "optimizer": [
        "AttributeError: 'str' object has no attribute 'minimize'",
        "ValueError: Unknown optimizer: 'adamw'. Please ensure you are using a custom object scope",
    ],
    "missing_kernel": [
        "NotFoundError: No registered 'AddN' OpKernel for 'GPU' devices compatible with node {{node bert/add}}",
        "InvalidArgumentError: No OpKernel was registered to support Op 'CudnnRNN' used by {{node gru/CudnnRNN}}",
    ],
    "colocation": [
        "InvalidArgumentError: Cannot assign a device for operation tcn/conv1d/ReadVariableOp: Could not"
    ],
    "spurious_shape": [
        "INVALID_ARGUMENT:  input must be 4-dimensional[2,8,8,8,16]",
        "InvalidArgumentError: Incompatible shapes: [0] vs. [3,16,8]",
    ],
    "native_crash": [
        "MPSLibrary.mm:504: failed assertion `MPSKernel MTLComputePipelineStateCache unable to load function'",
        "12/90 [==>....] - ETA: 3s - loss: 1.2zsh: segmentation fault  python fit.py",
        "[2]    4242 abort      python3 fit.py",
        "F ./tensorflow/core/framework/tensor.h:863] Check failed: IsAligned()",
    ],
    "command_buffer": [
        "Error: command buffer exited with error status.\n\tInternal Error (0000000e:Internal Error)"
    ],
    "out_of_memory": [
        "ResourceExhaustedError: OOM when allocating tensor with shape[64,512,512]",
        "Error: command buffer exited with error status.\n\tInsufficient Memory (00000008:kIOGPUCommandBuffer",
        "zsh: killed     python fit.py",
    ],
    "plugin_load": [
        "NotFoundError: dlopen(/venv/site-packages/tensorflow-plugins/libmetal_plugin.dylib, 0x0006): Library not",
        'Non-OK-status: INTERNAL: platform is already registered with name: "METAL"\nAbort trap: 6',
    ],
    "install": [
        "zsh: illegal hardware instruction  python",
        "A module that was compiled using NumPy 1.x cannot be run in NumPy 2.1.0",
        "ImportError: dlopen(_pywrap_tf.so): mach-o file, but is an incompatible architecture (have 'x86_64')",
    ],
    "user_error": [
        "InvalidArgumentError: Incompatible shapes: [32,10] vs. [32,7]",
        "\x1b[0;31mValueError\x1b[0m: Shapes (None, 1) and (None, 3) are incompatible\r\n",
        "FileNotFoundError: [Errno 2] No such file or directory: 'metal_plugin_notes.csv'",
    ],
    "harmless": ["", "W cpu_utils.cc:128] Failed to get CPU frequency: 0 Hz"],
}


@pytest.mark.parametrize(("kind", "log"), [(kind, log) for kind, logs in LOGS.items() for log in logs])
def test_a_log_is_diagnosed_through_the_noise_around_it(kind, log):
    fault = diagnose(Evidence(log=BANNER + log))
    assert fault.kind == kind
    assert fault.evidence
    assert kind == "harmless" or fault.evidence not in BANNER


def test_a_log_that_says_nothing_is_unknown():
    assert diagnose(Evidence(log="Epoch 3/9 - loss: 0.4 - mean_absolute_error: 0.2")).kind == "unknown"


def op_error(message, **place):
    return ErrorRaised("op", message, located=Fault("unknown", **place))


@pytest.mark.parametrize(
    ("error", "on_gpu", "on_cpu"),
    [
        (op_error("Incompatible shapes: [4] vs. [5]"), "spurious_shape", "user_error"),
        (op_error("something new"), "unknown", "user_error"),
        (op_error("something new", in_update=True), "optimizer", "user_error"),
        (op_error("bad row\n\t [[{{node IteratorGetNext}}]]"), "user_error", "user_error"),
        (op_error("ResourceExhaustedError: a.tfrecord; Too many open files"), "user_error", "user_error"),
        (op_error("OOM when allocating"), "out_of_memory", "out_of_memory"),
        (
            ErrorRaised("python", "ValueError: Cannot assign a device for operation x"),
            "user_error",
            "user_error",
        ),
        (ErrorRaised("nan", "the loss is NaN at step 3"), "wrong_result", "user_error"),
    ],
)
def test_the_cpu_is_the_judge(error, on_gpu, on_cpu):
    assert [diagnose(Evidence(device=device, error=error)).kind for device in ("gpu", "cpu")] == [
        on_gpu,
        on_cpu,
    ]


@pytest.mark.parametrize(
    ("facts", "kind"),
    [
        ({"return_code": -signal.SIGKILL, "memory_share": 0.1}, "native_crash"),
        ({"return_code": -signal.SIGKILL, "memory_share": 0.95}, "out_of_memory"),
        ({"return_code": -signal.SIGKILL, "memory_share": 0.95, "memory_was_climbing": True}, "leak"),
        ({"return_code": -signal.SIGSEGV, "memory_share": 0.95}, "native_crash"),
        ({"return_code": 3}, "user_error"),
        ({"return_code": -signal.SIGABRT, "importing": True, "plugin_in_play": True}, "plugin_load"),
        ({"return_code": -signal.SIGABRT, "importing": True}, "install"),
        ({"return_code": -signal.SIGKILL, "importing": True, "plugin_in_play": True}, "native_crash"),
    ],
)
def test_a_silent_death_is_judged_by_its_circumstances(facts, kind):
    assert diagnose(Evidence(device="gpu", **facts)).kind == kind
