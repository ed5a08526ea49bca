"""Clean installs, which need the package index."""

import csv
import json
import os
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest

from harness import free_port, serving, shown
from macml.runner.policy.stacks import problems

pytestmark = pytest.mark.full

ROOT = Path(__file__).parent.parent
UV = shutil.which("uv") or ROOT / "build" / "uv" / "bin" / "uv"


def run(*line, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, line)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def resolved(python, *flags, chip="aarch64"):
    target = ["--python-platform", f"{chip}-apple-darwin", "--python-version", python, *flags]
    pins = run(UV, "pip", "compile", "pyproject.toml", *target, cwd=ROOT, MACOSX_DEPLOYMENT_TARGET="14.0")
    return dict(re.findall(r"^([\w-]+)==(\S+)", pins, re.MULTILINE))


def problems_of(versions, python):
    return problems({"os": "macOS 27.0", "chip": "Apple M1", "python": python, **versions})


@pytest.mark.parametrize(
    ("python", "extra"),
    [
        ("3.10", None),
        ("3.11", None),
        ("3.12", None),
        ("3.10", "legacy"),
        ("3.11", "legacy"),
        ("3.11", "mlx"),
        ("3.12", "mlx"),
    ],
)
def test_each_stack_resolves_for_apple_silicon_to_versions_that_fit(python, extra):
    versions = resolved(python, *["--extra", extra] * bool(extra))
    assert versions["keras"].startswith("2.15" if extra == "legacy" else "3.")
    assert ("mlx-metal" in versions) == (extra == "mlx")
    assert problems_of(versions, python) == []


def test_the_torch_extra_resolves_for_python_3_13_without_tensorflow():
    versions = resolved("3.13", "--extra", "torch")
    assert ("torch" in versions, [name for name in versions if name.startswith("tensorflow")]) == (True, [])
    assert problems_of(versions, "3.13") == []


@pytest.mark.parametrize(
    "installed",
    ["tensorflow-metal==1.1.0", "numpy==1.26.4", "tensorflow==2.16.2", "tensorflow==2.15.0", "scipy==1.15.3"],
)
def test_so_does_an_install_into_an_environment_that_has_other_versions(tmp_path, installed):
    # uv keeps what its output file already pins where it can, as pip keeps what is installed.
    (tmp_path / "pins.txt").write_text(installed)
    assert problems_of(resolved("3.11", "--output-file", tmp_path / "pins.txt"), "3.11") == []


def test_an_intel_python_has_nothing_to_compile():
    wheels_only = ["--only-binary", ":all:", "--no-binary", "antlr4-python3-runtime"]  # Hydra's: pure Python.
    assert resolved("3.11", chip="x86_64") == resolved("3.11", *wheels_only, chip="x86_64")


def test_the_readme_offers_the_legacy_extra_with_pythons_that_it_resolves_for():
    (line,) = (line for line in (ROOT / "README.md").read_text().splitlines() if "[legacy]" in line)
    pythons = re.findall(r"3\.1\d", line)
    assert pythons and all(resolved(python, "--extra", "legacy") for python in pythons)


def write_houses(path, rows, **prices):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "area", "district", *prices])
        for row in range(rows):
            area, district = 40 + row * 37 % 120, row % 2
            table.writerow(
                [row, area, ["north", "south"][district], *(f(area, district) for f in prices.values())]
            )


def requirement(source, tmp_path):
    if source == "git":
        return f"macml-train @ git+{ROOT.resolve().as_uri()}"
    # Through the source distribution, so that a file which either lacks is missed.
    run(UV, "build", "-q", "--out-dir", tmp_path / "dist", cwd=ROOT)
    return next((tmp_path / "dist").glob("*.whl"))


@pytest.mark.tensorflow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_commands_work_in_a_clean_install(tmp_path, source):
    run(UV, "venv", "-q", "--python", "3.11", "env", cwd=tmp_path)
    run(UV, "pip", "install", "-q", "--python", "env", requirement(source, tmp_path), cwd=tmp_path)
    write_houses(tmp_path / "houses.csv", 600, price=lambda area, district: 3000 * area + 50_000 * district)
    write_houses(tmp_path / "new.csv", 3)
    shutil.copy(ROOT / "examples/plain_script/train.py", tmp_path / "my_script.py")

    programs, lines = tmp_path / "env" / "bin", shown("README.md")
    clean = {"PATH": f"{programs}:{os.defpath}", "PYTHONDONTWRITEBYTECODE": ""}
    screen = "".join(
        run("sh", "-c", line, cwd=tmp_path, **clean) for line in lines if line.startswith("macml-")
    )
    for words in ("tensorflow-metal is not installed", "Held-out accuracy", "Best:", "Nothing is wrong"):
        assert words in screen
    assert "<svg" in (tmp_path / "first" / "report.html").read_text()
    with (tmp_path / "predictions.csv").open() as file:
        prices = [float(row["price"]) for row in csv.DictReader(file)]
    assert prices == pytest.approx([120_000, 281_000, 342_000], rel=0.1)

    (ui,) = (line.split() for line in lines if line.startswith("mlflow"))
    port = free_port()
    with serving(tmp_path, programs / "mlflow", *ui[1:], "--host", "127.0.0.1", "--port", port, port=port):
        run_id = json.loads((tmp_path / "first" / "summary.json").read_text())["mlflow_run_id"]
        with urllib.request.urlopen(
            f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={run_id}"
        ) as answer:
            assert json.load(answer)["run"]["info"]["status"] == "FINISHED"
