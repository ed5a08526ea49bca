"""The Python that loads a run's model outside macml, with each remedy of its plan done by hand."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from macml.runner.policy.plan import argument_of, name_of
from macml.runner.records import file_names
from macml.runner.records.story import Story


@dataclass(frozen=True)
class Snippet:
    """The lines of Python that apply one remedy by hand."""

    before_import: str = ""
    before_loading: str = ""
    after_loading: str = ""
    """`{}` stands for the remedy's argument."""


def _passes_off(*names: str) -> str:
    """Return the line of Python that turns off these passes of TensorFlow's graph optimizer."""
    return f"tf.config.optimizer.set_experimental_options({dict.fromkeys(names, False)})"


_NO_GPU = 'tf.config.set_visible_devices([], "GPU")'

_PLAIN_LOOPS = Snippet(
    after_loading="for layer in model._flatten_layers(): layer.use_cudnn = layer._could_use_gpu_kernel = False"
)
SNIPPETS = {
    "xla_off": Snippet(
        before_loading="type(tf.function(lambda: 0))._jit_compile = property(lambda f: None, lambda f, on: None)"
    ),
    "fusion_off": Snippet(
        'import os; os.environ["TURN_OFF_REMAPPER"] = "1"',
        _passes_off("use_plugin_optimizers", "remapping", "layout_optimizer"),
    ),
    "arithmetic_off": Snippet(before_loading=_passes_off("arithmetic_optimization")),
    "folding_off": Snippet(before_loading=_passes_off("constant_folding")),
    "cudnn_off": _PLAIN_LOOPS,
    "pack_masks": _PLAIN_LOOPS,
    "legacy_optimizer": Snippet(
        after_loading="# Keras's own optimizers failed on this GPU. Train it further with macml-run, or on the CPU."
    ),
    # Keras has no way to load some layers on one device and the rest on another.
    "pin_to_cpu": Snippet(before_loading=_NO_GPU),
    "micro_batch": Snippet(after_loading="# A batch of the run's size had to be split into {} parts."),
    "relax_gpu_timeout": Snippet('import os; os.environ["AGX_RELAX_CDM_CTXSTORE_TIMEOUT"] = "1"'),
    "tuning_off": Snippet(),
    "gpu_tuning": Snippet(),
    "gpu_tuning_off": Snippet(),
    "mlx": Snippet('import os; os.environ["KERAS_BACKEND"] = "mlx"'),
    "cpu": Snippet(before_loading=_NO_GPU),
}


def loading_lines_of_run(story: Story, model: Path) -> str | None:
    """Return Python code that loads a finished run's model from this path, or None if it needs nothing special."""
    if story.status != "finished" or story.exported is None:
        return None
    definitions = story.exported.details.get("definitions")
    return loading_lines(story.attempts[-1].remedies, str(model), definitions, uses_torch=story.uses_torch)


def loading_lines(
    remedies: Iterable[str],
    path: str,
    definitions: Mapping[str, Any] | None = None,
    *,
    uses_torch: bool = False,
) -> str | None:
    """Return Python code that loads the model at `path` with these remedies applied by hand.

    `definitions` is what the export has reported of the model's own layers. Returns None if no remedy needs any code.
    """
    remedies = list(remedies)
    if uses_torch:
        return _lines_for_torch(remedies, path, definitions or {})
    is_mlx = "mlx" in remedies  # Then TensorFlow's remedies have nothing to act on.
    remedies = ["mlx"] if is_mlx else remedies
    steps = [(SNIPPETS.get(name_of(remedy), Snippet()), argument_of(remedy)) for remedy in remedies]
    if all(step == Snippet() for step, _ in steps):
        return None
    lines = [
        *(step.before_import for step, _ in steps),
        "import keras" if is_mlx else "import keras, tensorflow as tf",
        *(step.before_loading for step, _ in steps),
        *_load_model(path, definitions or {}),
        *(step.after_loading.format(argument) for step, argument in steps),
    ]
    return "\n".join(filter(None, dict.fromkeys(lines)))


def _lines_for_torch(remedies: list[str], path: str, definitions: Mapping[str, Any]) -> str | None:
    """Return Python code that loads a model on PyTorch's CPU, or None if the run has found no fault with the GPU."""
    if not any(name_of(remedy) in ("pin_to_cpu", "cpu") for remedy in remedies):
        return None
    choose = 'import os; os.environ.update(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE="cpu")'
    return "\n".join([choose, "import keras", *_load_model(path, definitions)])


def _load_model(path: str, definitions: Mapping[str, Any]) -> list[str]:
    """Return the lines that load the file itself, with the model's own layers if it has any."""
    if not definitions.get("names"):
        return [f"model = keras.models.load_model({path!r})"]
    if "problem" in definitions or definitions["has_blanks"]:
        names = [name for name in definitions["names"] if name.isidentifier()]
        objects = ", ".join(f"{name!r}: {name}" for name in names)
        return [
            f"# First define {', '.join(names) or 'what its lambdas use'}, as your own code does.",
            f"model = keras.models.load_model({path!r}, {{{objects}}}, safe_mode=False)",
        ]
    return [
        "from macml.runner.codec.keras_file import load_with_definitions",
        f"model = load_with_definitions({path!r}, {str(Path(path).with_name(file_names.DEFINITIONS))!r})",
    ]
