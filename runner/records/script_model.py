"""Describes the model of a script's run as one that takes arrays and gives values. Only the script knows more."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any

from macml.runner.codec.description import Description
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.run_folder import our_file, story_of


def describe_script_model(folder: Path) -> Description:
    """Build what `inputs.json` would hold for a script's model. Raises BadInput if its inputs are unknown."""
    exported = story_of(folder).exported
    details = exported.details if exported else {}
    tensors = details.get("inputs") or _inputs_it_was_built_for(our_file(folder, file_names.MODEL))
    if not tensors:
        raise BadInput(
            f"The model in {folder} does not say which inputs it takes. Load its model.keras with Keras."
        )
    specs = [{"shape": list(tensor["shape"][1:]), "dtype": tensor["dtype"]} for tensor in tensors]
    description: Description = {
        "kind": "arrays",
        "inputs": specs[0] if len(specs) == 1 else specs,
        "outputs": "values",
    }
    shapes = [list(tensor["shape"][1:]) for tensor in details.get("outputs", ())]
    if len(shapes) > 1:
        description["heads"] = [
            {"name": f"output_{index}", "output_shape": shape} for index, shape in enumerate(shapes)
        ]
    else:
        description["output_shape"] = shapes[0] if shapes else [None]
    return description


def _inputs_it_was_built_for(model_file: Path) -> list[dict[str, Any]]:
    """Return the one input that a saved subclass of `Model` was built for, if its file has that shape."""
    try:
        with zipfile.ZipFile(model_file) as archive:
            shape = json.loads(archive.read("config.json"))["build_config"]["input_shape"]
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        return []
    is_one_array = isinstance(shape, list) and all(isinstance(size, int | None) for size in shape)
    return [{"shape": shape, "dtype": "float32"}] if is_one_array else []
