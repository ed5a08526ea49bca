"""A notebook under macml-run, in a terminal, against the same notebook on a real kernel."""

import json
import re

import nbformat
import pexpect
import pytest

from harness import command, environment

CELLS = [
    "import json\nhelp(json.loads)",
    "json??",
    '!git init -q && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m "$(seq 99)" && git log --format=%B',
    "%mkdir repo\n%cd -q repo",
    "%%writefile tool.py\nANSWER = 42",
    "%load_ext autoreload\n%autoreload 2\nimport tool\ntool.ANSWER",
    "%less tool.py",
    "kept = 7\n%store kept\ndel kept\n%store -r kept\nkept",
    "%autosave 0",
    "%%bash\necho from bash",
    "%%capture held\nprint('unseen')",
    "%%html\n<b>bold</b>",
    "import asyncio\nawait asyncio.sleep(0)\nheld.stdout",
    "shown = display('first', display_id=True)\nshown.update('second')",
    "from IPython.display import clear_output\nprint('gone')\nclear_output(wait=True)\nprint('left')",
    "display({'application/json': {'loss': float('nan')}, 'image/png': b'png'}, raw=True)",
]
ENDING = ["exit()\nprint('the cell goes on')", "open('too late', 'w')"]


def notebook_of(sources):
    return nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))


def shown(cell):
    """Return a cell's printed text and its other outputs, however the text was cut into messages."""
    printed = "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
    others = [(output.output_type, output.get("data")) for output in cell.outputs if "name" not in output]
    return re.sub(r"\x1b\[[\d;]*m|\r", "", printed), others


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    nbformat.write(notebook_of([*CELLS, *ENDING]), folder / "book.ipynb")
    env = environment(folder) | {"IPYTHONDIR": str(folder / "ipython"), "TERM": "xterm", "PAGER": "sleep 999"}
    line = f"{command('macml-run')} --out run --set mlflow.enabled=false book.ipynb"
    screen, status = pexpect.run(line, cwd=folder, env=env, timeout=120, withexitstatus=True)
    assert status == 0, screen.decode()[-3000:]
    assert not (folder / "repo" / "too late").exists()
    text = (folder / "run" / "book.ipynb").read_text()
    json.loads(text, parse_constant=refuse)
    return nbformat.reads(text, 4)


def test_no_pager_waits_the_magics_work_and_exit_ends_the_run(stored):
    nbformat.validate(stored)
    cells = [shown(cell) for cell in stored.cells]
    assert "Deserialize" in cells[0][0]
    assert "\n99\n" in cells[2][0]
    assert cells[5][1] == [("execute_result", {"text/plain": "42"})]
    assert cells[7][1] == [("execute_result", {"text/plain": "7"})]
    assert cells[-2:] == [("the cell goes on\n", []), ("", [])]


@pytest.mark.full
def test_each_cell_shows_what_it_does_on_a_real_kernel(stored, tmp_path):
    import nbclient

    theirs = notebook_of(CELLS)
    env = environment(tmp_path) | {"IPYTHONDIR": str(tmp_path / "ipython")}
    nbclient.NotebookClient(theirs, timeout=120).execute(cwd=str(tmp_path), env=env)
    assert [shown(cell) for cell in stored.cells[: len(CELLS)]] == [shown(cell) for cell in theirs.cells]
