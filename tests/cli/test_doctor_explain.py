import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest

from harness import command
from macml.callbacks.events import ErrorRaised
from macml.runner import BadInput
from macml.runner.cli import doctor
from macml.runner.policy.diagnosis import Evidence, diagnose

LOG = """\
2025-01-02 10:00:01.1: I registry.cc:114] Plugin optimizer for device_type GPU is enabled.
Traceback (most recent call last):
  File "fit.py", line 31, in <module>
NotFoundError: Graph execution error: the node failed since it could not find registered platform with id: 0x12
"""
PASTES = {
    "plain": LOG,
    "CRLF": LOG.replace("\n", "\r\n"),
    "colours": LOG.replace("registered", "\x1b[0;31mregistered\x1b[0m"),
    "colours without their escape": LOG.replace("registered", "[0;31mregistered[0m"),
    "quoted and wrapped": "\n".join(
        f"> {part}" for line in LOG.splitlines() for part in textwrap.wrap(line, 76)
    ),
    "cut mid-word": "\n".join(
        line[at : at + 40] for line in LOG.splitlines() for at in range(0, len(line), 40)
    ),
    "notebook": json.dumps(
        {"cells": [{"outputs": [{"traceback": LOG.replace("find", "\x1b[1mfind").splitlines()}]}]}
    ),
    "buried": "step 1 done\n" * 200_000 + LOG + "step 2 done\n" * 200_000,
}


@pytest.fixture
def explain(tmp_path, capsys):
    def run(text, encoding="utf-8"):
        (tmp_path / "log").write_bytes(text.encode(encoding))
        assert doctor.run(["--explain", str(tmp_path / "log"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("paste", PASTES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_log_reads_the_same_however_it_was_pasted(explain, paste, encoding):
    answer = explain(PASTES[paste], encoding)
    assert list(answer) == ["kind", "evidence", "remedies", "advice"]
    assert (answer["kind"], answer["remedies"]) == ("xla_unsupported", ["xla_off", "cpu"])
    assert "could not find registered platform" in answer["evidence"]


@pytest.mark.parametrize("text", ["", "Epoch 3/9\nloss: 0.31", "\x00\xff" * 100])
def test_it_says_when_it_does_not_know(explain, text):
    assert (explain(text)["kind"], explain(text)["remedies"]) == ("unknown", [])


def saved(name):
    return (Path(__file__).parent / "logs" / f"{name}.log").read_text()


@pytest.mark.parametrize(
    ("log", "kind", "advice"),
    [
        (saved("mutex_abort"), "install", "TensorFlow 2.20 clashes"),
        (saved("mutex_block"), "install", "TensorFlow 2.20 clashes"),
        (saved("metric_twice"), "install", "out of step"),
        (saved("mps_no_op"), "missing_kernel", "PYTORCH_ENABLE_MPS_FALLBACK=1"),
        (saved("mps_float64"), "missing_kernel", "float32"),
        (saved("jax_legalize"), "missing_kernel", "JAX_PLATFORMS=cpu"),
        (saved("jax_memory_space"), "install", "jax==0.5.0"),
        (saved("import_fails"), "install", "macml-doctor"),
        (saved("mlx_metallib"), "install", "mlx-metal"),
        (saved("mlx_on_intel"), "install", "arm64 Python"),
        (saved("mlx_no_kernel"), "missing_kernel", "stream=mx.cpu"),
        (saved("certificates"), "install", "Install Certificates.command"),
        (saved("two_openmp"), "install", "OpenMP"),
        (saved("two_openmp") + "zsh: abort      python fit.py", "install", "OpenMP"),
        (saved("open_files"), "user_error", "ulimit -n"),
        (saved("fork_abort"), "native_crash", "spawn"),
        ("RuntimeError: [metal::malloc] Resource limit (499000) exceeded.", "out_of_memory", "mx.eval"),
        ("libc++abi: terminating: [Compile::eval_cpu] Failed to compile function", "install", "xcode-select"),
        ("9   libmlx.dylib   mlx::core::gpu::check_error(MTL::CommandBuffer*)", "command_buffer", "mx.eval"),
        ("keras-hub 0.32.0 depends on tensorflow>=2.20", "install", "keras-hub==0.25.1"),
        ("RuntimeError: MPS backend out of memory (MPS allocated: 9.0 GB)", "out_of_memory", "PyTorch"),
        ("ERROR: No matching distribution found for tensorflow-text", "install", "tensorflow-text==2.18.1"),
        ("ModuleNotFoundError: No module named 'tensorflow_text'", "install", "tensorflow-text==2.18.1"),
        ("ERROR: No matching distribution found for tensorflow-addons", "install", "PyPI"),
        ("ERROR: No matching distribution found for tensorflow-metal", "install", "macml-doctor"),
        (
            "ImportError: dlopen(_spropack.so): '__thread_bss' has a zero-fill section type",
            "install",
            "scipy!=",
        ),
        ("AttributeError: 'str' object has no attribute 'minimize'", "optimizer", "AdamW()"),
        ("AttributeError: 'Adam' object has no attribute 'build'", "optimizer", "compile=False"),
    ],
    ids=lambda text: text[-24:],
)
def test_what_no_remedy_answers_gets_advice_of_its_own_and_no_promise(explain, log, kind, advice):
    answer = explain(log)
    assert (answer["kind"], answer["remedies"], advice in answer["advice"]) == (kind, [], True)


def test_legacy_optimizers_in_keras_3_get_the_answer_that_a_run_gives(explain):
    message = "ImportError: `keras.optimizers.legacy` is not supported in Keras 3."
    in_a_run = diagnose(Evidence(device="gpu", error=ErrorRaised("python", message)))
    assert (explain(message)["kind"], explain(message)["remedies"]) == (in_a_run.kind, [])


@pytest.mark.parametrize(
    ("frames", "kind"),
    [
        ('  File "/e/site-packages/keras/src/api.py", line 3, in <module>\n    x()\nKeyError: 1', "install"),
        ("File ~/e/site-packages/tensorflow/__init__.py:38\n---> 38 x()\n\nKeyError: 1", "install"),
        ("~/e/site-packages/tensorflow/__init__.py in <module>\n---> 38 x()\n\nKeyError: 1", "install"),
        ('  File "/e/site-packages/tensorflow/__init__.py", line 3, in <module>\n    from goo', "install"),
        ("    import mlx.core as mx\nImportError: something new", "install"),
        ('  File "/e/site-packages/keras/src/api.py", line 3, in fit\n    x()\nKeyError: 1', "user_error"),
        ('  File "/home/keras/mine.py", line 3, in <module>\n    x()\nKeyError: 1', "user_error"),
        ("    from keras.layers import Dens\nImportError: cannot import name 'Dens'", "user_error"),
    ],
    ids=range(8),
)
def test_an_error_is_judged_by_where_it_arose(explain, frames, kind):
    log = f'Traceback (most recent call last):\n  File "fit.py", line 1, in <module>\n{frames}\n'
    error = ErrorRaised("python", log.splitlines()[-1], traceback=log)
    assert explain(log)["kind"] == diagnose(Evidence(device="gpu", error=error)).kind == kind


def test_an_exploding_loss_may_be_the_gpus_doing(explain):
    answer = explain(saved("loss_explodes"))
    assert (answer["kind"], "To find out" in answer["advice"]) == ("wrong_result", True)
    assert answer["evidence"] == "the loss falls to 0.22, and then rises to 7.4"


@pytest.mark.parametrize(
    "log",
    [
        "loss: 2.3\nloss: 1e-04\nloss: 0.02",
        "loss: 0.5 - val_loss: 0.4\nloss: 0.2 - val_loss: 90",
        "Epoch 1/2\nloss: 0.5\nEpoch 1/9\nloss: 4000\nloss: 300",
        "loss: -0.1\nloss: -0.9",
    ],
    ids=["a small loss jumps", "overfitting", "another model", "a negative loss"],
)
def test_other_curves_are_no_explosion(explain, log):
    assert explain(log)["kind"] == "unknown"


STARTED = "Metal device set to: Apple M3\n"
TRAINED = "Epoch 7/9\n50/50 ━━━━━━━━ 3s 60ms/step - loss: 0.31\n"
MUTEX = "libc++abi: terminating due to uncaught exception of type system_error: mutex lock failed: Invalid argument\n"
NO_PLUGIN = "NotFoundError: dlopen(/e/tensorflow-plugins/libmetal_plugin.dylib): Symbol not found\n"
NO_BUILD = "AttributeError: 'Adam' object has no attribute 'build'"
SLOW_ADAM = "WARNING:absl:At this time, the v2.11+ optimizer `Adam` runs slowly on M1/M2 Macs\n"
WINDOW = "*** Terminating app due to uncaught exception 'NSInternalInconsistencyException', reason: '{}'\nzsh: abort"
IN_CONTEXT = {
    "mutex after training": (TRAINED + MUTEX, "native_crash", "crashed"),
    "recursive mutex": (
        STARTED + TRAINED + MUTEX.replace(" mutex", " recursive_mutex"),
        "native_crash",
        "crashed",
    ),
    "mutex in a loop of one's own": ("step 3,000 done\n" + MUTEX, "native_crash", "crashed"),
    "mutex once the plugin has loaded": (STARTED + MUTEX, "native_crash", "crashed"),
    "mutex under another release": ("TensorFlow version: 2.16.2\n" + MUTEX, "native_crash", "crashed"),
    "mutex under 2.20": ("tensorflow==2.20.0\ntensorflow-metal 1.2.0\n" + MUTEX, "install", "2.20"),
    "mutex in the next command": (TRAINED + "me@mac ~ % python b.py\n" + MUTEX, "install", "2.20"),
    "illegal at the start": ("zsh: illegal hardware instruction  python", "install", "chip"),
    "illegal after training": (TRAINED + "zsh: illegal hardware instruction", "native_crash", "crashed"),
    "segfault at import": (">>> import tensorflow as tf\nzsh: segmentation fault", "install", "chip"),
    "segfault on Linux": ("name: NVIDIA A100\nSegmentation fault", "native_crash", "not from a Mac"),
    "a survived complaint": ("_ARRAY_API not found\n" + TRAINED + "zsh: killed", "out_of_memory", "Memory"),
    "versions that fit": (
        "tensorflow 2.18.1\ntensorflow-metal 1.2.0\n" + NO_PLUGIN,
        "plugin_load",
        "fit each",
    ),
    "versions that do not": (
        "tensorflow 2.18.1\ntensorflow-metal 1.1.0\n" + NO_PLUGIN,
        "plugin_load",
        "not match",
    ),
    "Keras 2's error under Keras 3": ("keras: 3.5.0\n" + NO_BUILD, "user_error", "program"),
    "NaN at once": (STARTED + "Epoch 1/3\nloss: nan\nEpoch 2/3\nloss: nan", "wrong_result", "labels outside"),
    "infinite at once": (SLOW_ADAM + "step 1 train_loss=inf", "wrong_result", "labels outside"),
    "NaN after a negative loss": (STARTED + "loss: -0.3\nloss: nan", "wrong_result", "To find out"),
    "NaN in validation": (STARTED + "loss: 0.3 - val_loss: nan", "wrong_result", "To find out"),
    "a loss that never moves": (STARTED + "loss: 2.3026\n" * 4, "unknown", "No known"),
    "an error that we do not know": (STARTED + SLOW_ADAM + "fatal: the flux is gone", "unknown", "No known"),
    "a healthy run": (STARTED + TRAINED + "loss: 0.2 - mean_absolute_error: 0.1", "harmless", "healthy"),
    "a window": (
        WINDOW.format("NSWindow should only be instantiated on the main thread!"),
        "user_error",
        'use("Agg")',
    ),
    "an event loop": (
        WINDOW.format("nextEventMatchingMask should only be called from the Main Thread!"),
        "user_error",
        "window",
    ),
    "the display under MLX": (
        "[METAL] Command buffer execution failed: Impacting Interactivity",
        "command_buffer",
        "AGX_RELAX",
    ),
}


@pytest.mark.parametrize("case", IN_CONTEXT)
def test_a_message_is_read_with_the_rest_of_its_log(explain, case):
    log, kind, advice = IN_CONTEXT[case]
    answer = explain(log)
    assert answer["kind"] == kind
    assert advice in answer["advice"]


def test_work_that_held_up_the_display_gets_the_reported_cure_first(explain):
    answer = explain("Error: command buffer exited with error status.\n\tImpacting Interactivity (0000000e)")
    assert answer["remedies"][0] == "relax_gpu_timeout"
    assert "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1" in answer["advice"]


def test_a_missing_log_is_named():
    with pytest.raises(BadInput, match="nowhere cannot be read"):
        doctor.run(["--explain", "nowhere"])


def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    line = [command("macml-doctor"), "--explain", "-"]
    done = subprocess.run(line, input=b"Segmentation fault", stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""
