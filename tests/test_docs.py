"""The manual against the code. A block marked `sh` or `python` under docs/ is run; a bare one is a sketch."""

import dataclasses
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness import command, finish, shown, start
from macml.configs import data_types, model_types, schema
from macml.runner.policy.remedies import REMEDIES
from macml.runner.records.secrets import flatten

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples" / "README.md"]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_the_table_of_keys_is_the_schema():
    rows = re.findall(r"^\| `([\w.]+)` \| `(.+?)` \|", page("configs").partition("## Keys")[2], re.MULTILINE)
    defaults = flatten(dataclasses.asdict(schema.Config()))
    assert {key: yaml.safe_load(value) for key, value in rows} == {
        k: v for k, v in defaults.items() if v != "???"
    }


@pytest.mark.parametrize(
    ("name", "types", "prefix"), [("data", data_types, "data."), ("models", model_types, "")]
)
def test_every_key_of_a_source_or_model_is_explained(name, types, prefix):
    keys = {
        f.name
        for one in vars(types).values()
        if dataclasses.is_dataclass(one) and one.__module__ == types.__name__
        for f in dataclasses.fields(one)
    }
    assert [key for key in keys - {"name"} if f"`{prefix}{key}`" not in page(name)] == []


def test_every_option_and_remedy_is_listed():
    options = [path.stem for path in ROOT.glob("configs/*/*.yaml")]
    assert [name for name in options if f"`{name}`" not in page("configs")] == []
    assert [name for name in REMEDIES if f"`{name}" not in page("faults").partition("## Remedies")[2]] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_link_leads_somewhere(path):
    for target in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', path.read_text()):
        file, _, anchor = target.partition("#")
        found = path.parent / file if file else path
        assert found.exists(), target
        assert not anchor or re.search(
            rf"^#+ {anchor.replace('-', ',?[ -]')}$", found.read_text(), re.I | re.M
        ), target


@pytest.mark.parametrize("line", shown("docs/configs.md") + shown("docs/faults.md"))
def test_the_commands_shown_work(tmp_path, line):
    program, *arguments = shlex.split(line)
    done = subprocess.run([command(program), *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr


@pytest.mark.full
@pytest.mark.tensorflow
def test_the_python_shown_works(tmp_path):
    (program,) = blocks("python", "python")
    check = "print(probabilities.shape, len(history.epoch))"
    assert subprocess.check_output([sys.executable, "-c", program + check], cwd=tmp_path).endswith(
        b"(8, 10) 5\n"
    )


@pytest.mark.full
@pytest.mark.tensorflow
def test_the_model_shown_trains(tmp_path):
    (tmp_path / "my_module.py").write_text(blocks("models", "python")[0])
    (line,) = shown("docs/models.md")
    run = finish(start(tmp_path, *shlex.split(line)[1:], "hydra.run.dir=run"), tmp_path)
    assert run.summary["metrics"]["val_accuracy"] > 0.9


def test_the_architecture_names_every_folder():
    text = (ROOT / "ARCHITECTURE.md").read_text()
    folders = {path.parent.name for top in ("runner", "callbacks") for path in (ROOT / top).rglob("*.py")}
    assert sorted(name for name in folders if f"{name}/`" not in text) == []
