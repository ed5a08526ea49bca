"""The names that users' scripts rely on. Add to these lists, and never take from them."""

import inspect
from importlib import metadata

import pytest
from data.samples import config_of

import macml.callbacks
import macml.runner
from macml.callbacks.events import FaultKind
from macml.runner.policy.remedies import REMEDIES
from macml.runner.story import Story
from macml.runner.tracking.secrets import flatten

KEYS = """
seed debug device train.epochs train.batch_size train.keep optimizer.learning_rate data.root data.limit
fallback.enabled fallback.start_with fallback.race fallback.remember fallback.max_slowdown monitor.hang_seconds
monitor.memory_limit_mb checkpoint.every_seconds sweep.objective mlflow.tracking_uri mlflow.experiment
"""
KINDS = """
xla_unsupported optimizer missing_kernel colocation spurious_shape native_crash command_buffer hang leak
out_of_memory slow wrong_result plugin_load install user_error harmless unknown
"""
REMEDY_NAMES = (
    "xla_off fusion_off arithmetic_off cudnn_off legacy_optimizer pin_to_cpu micro_batch cpu retry recycle"
)
COMMANDS = "macml-train macml-predict macml-run macml-doctor"
SUMMARY = "format status steps metrics mlflow_run_id seconds_lost attempts"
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
