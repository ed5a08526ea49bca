"""The names that users' scripts rely on. Add to these lists, and never take from them."""

import inspect
import pkgutil
from importlib import metadata

import pytest
from data.samples import config_of

import macml.callbacks
import macml.runner
from macml.callbacks.events import FaultKind
from macml.runner.policy.remedies import REMEDIES
from macml.runner.records.secrets import flatten
from macml.runner.records.story import Story

KEYS = """
seed debug device train.epochs train.batch_size train.keep optimizer.learning_rate data.root data.limit
fallback.enabled fallback.start_with fallback.race fallback.remember fallback.max_slowdown monitor.hang_seconds
monitor.memory_limit_mb checkpoint.every_seconds sweep.objective mlflow.tracking_uri mlflow.experiment
fallback.strict checkpoint.allow_changed_model sweep.prune sweep.max_hours
"""
KINDS = """
xla_unsupported optimizer missing_kernel colocation spurious_shape native_crash command_buffer hang leak
out_of_memory slow wrong_result plugin_load install user_error internal unchecked harmless unknown
"""
REMEDY_NAMES = """
xla_off fusion_off arithmetic_off folding_off cudnn_off legacy_optimizer pin_to_cpu micro_batch cpu retry recycle
"""
COMMANDS = "macml macml-train macml-predict macml-run macml-doctor"
SUMMARY = "format status steps metrics mlflow_run_id seconds_lost attempts verified"
ENTRIES = "train predict serve script function probes"
SOURCES = "arrays bundled cifar images mnist series table text"
MODELS = "application auto cnn mlp recurrent resnet saved tcn transformer whitened_cnn"
API = "train multirun list_runs predict fit Predictor steps Summary BadInput RunFailed"
EVENTS = "Fault FaultKind FaultSeen Notice encode decode warn"
# A stored job or config, a console script, a pickle or a user's import holds each of these.
PATHS = [
    *(f"macml.runner.data.{name}.load" for name in SOURCES.split()),
    *(f"macml.runner.cli.{name}.main" for name in ("manage", "train", "predict", "run", "doctor")),
    *(f"macml.runner.{name}" for name in API.split()),
    *(f"macml.callbacks.events.{name}" for name in EVENTS.split()),
]
PATHS_WITH_TENSORFLOW = [
    *(f"macml.runner.models.{name}.build" for name in MODELS.split()),
    *(f"macml.runner.models.schedules.{name}" for name in ("cosine", "exponential", "piecewise")),
    *(f"macml.runner.worker.entries.{name}.run" for name in ENTRIES.split()),
    "macml.callbacks.twin.cpu_twin",
    "macml.callbacks.memory.MemoryMonitor",
    "macml.callbacks.parity.ParityCheck",
    "macml.callbacks.placement.PlacementMonitor",
    "macml.callbacks.step_time.StepTimeMonitor",
]
CALLBACKS = "StepTimeMonitor MemoryMonitor PlacementMonitor ParityCheck"


@pytest.mark.parametrize(
    ("promised", "present"),
    [
        (KEYS, lambda: flatten(config_of("+experiment=resnet_cifar"))),
        (KINDS, lambda: [kind.value for kind in FaultKind]),
        (REMEDY_NAMES, lambda: REMEDIES),
        (COMMANDS, lambda: metadata.distribution("macml-train").entry_points.names),
        (SUMMARY, lambda: Story().summary("").to_json()),
        (CALLBACKS, lambda: macml.callbacks.__all__),
    ],
    ids=["keys", "kinds", "remedies", "commands", "summary", "callbacks"],
)
def test_promised_names_exist(promised, present):
    assert set(promised.split()) - set(present()) == set()


@pytest.mark.parametrize(
    ("name", "first_parameters"),
    [
        ("train", "overrides"),
        ("predict", "run input output"),
        ("fit", "build_model x y"),
        ("Predictor", "run overrides"),
    ],
)
def test_the_python_api_keeps_its_arguments(name, first_parameters):
    assert " ".join(inspect.signature(getattr(macml.runner, name)).parameters).startswith(first_parameters)


@pytest.mark.parametrize("path", PATHS)
def test_a_released_path_still_leads_to_its_object(path):
    assert pkgutil.resolve_name(path).__name__ == path.rpartition(".")[2]


@pytest.mark.tensorflow
def test_so_does_each_that_needs_tensorflow():
    assert [path for path in PATHS_WITH_TENSORFLOW if not callable(pkgutil.resolve_name(path))] == []
