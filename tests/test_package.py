import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_every_package_is_installed():
    tomllib = pytest.importorskip("tomllib")
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent for top in ("runner", "callbacks", "configs") for path in (ROOT / top).rglob("*.py")
    }
    assert sorted(listed) == sorted("macml." + ".".join(folder.relative_to(ROOT).parts) for folder in folders)


def test_the_supervisor_starts_without_the_heavy_imports():
    program = (
        "import sys, macml.callbacks, macml.runner.cli.train, macml.runner.launch, macml.runner.cli.predict\n"
        "print([name for name in ('tensorflow', 'keras', 'mlflow', 'pandas') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
