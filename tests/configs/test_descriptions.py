import ast
import itertools
from pathlib import Path

import pytest

import macml.configs

MODULES = ["schema", "supervision", "training_types", "model_types", "data_types"]


@pytest.mark.parametrize("module", MODULES)
def test_every_key_has_a_one_line_description_under_its_definition(module):
    source = Path(macml.configs.__file__).with_name(f"{module}.py").read_text()
    descriptions = {}
    for group in ast.parse(source).body:
        if not isinstance(group, ast.ClassDef):
            continue
        for key, following in itertools.pairwise([*group.body, None]):
            # A subclass's `_target_` only gives a default to the key that its base class describes.
            if isinstance(key, ast.AnnAssign) and not (key.target.id == "_target_" and group.bases):
                text = following.value.value if isinstance(following, ast.Expr) else ""
                descriptions[f"{group.name}.{key.target.id}"] = text
    assert descriptions
    assert [key for key, text in descriptions.items() if not text.endswith(".") or "\n" in text] == []
