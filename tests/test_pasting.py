"""Every command in the docs means the same when it is pasted into a Mac's shell as it does in a script.

An interactive zsh takes `#` for a word, and refuses a pattern such as `a=[1,2]` that matches no file.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples" / "README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PROGRAM = r"(?:[\w.]+/bin/)?(?:macml-\w+|make|pip|uv|python[\d.]*|mlflow|dask|hf|source|eval)"
COMMAND = re.compile(rf"(?:[A-Z_]+=\S+ )*{PROGRAM}(?: |$)", re.MULTILINE)
SYNOPSIS = re.compile(r" \[[-\w]")


def commands(text):
    blocks = [body for language, body in BLOCK.findall(text) if language == "sh" or COMMAND.match(body)]
    inline = [span for span in re.findall(r"`([^`\n]+)`", BLOCK.sub("", text)) if COMMAND.match(span)]
    return [found.strip() for found in blocks + inline if not SYNOPSIS.search(found)]


def arguments_seen(shell, text, folder):
    """Each program is replaced by a function that writes down its arguments, and no other can be found."""
    record = '() { printf "<%s>" "$@" >> seen; echo >> seen; }\n'
    stand_ins = "".join(name + record for name in set(re.findall(PROGRAM, text)))
    (folder / "seen").write_text("")
    line = [shutil.which(shell[0]), *shell[1:]]
    # A session of its own, or an interactive shell would read the terminal that the tests run in.
    options = {"cwd": folder, "env": {"PATH": str(folder)}, "start_new_session": True, "capture_output": True}
    subprocess.run(line, input=f"{stand_ins}{text}\n", text=True, timeout=60, **options)
    return (folder / "seen").read_text()


def pastes(text, folder):
    meant = arguments_seen(["bash"], text, folder)
    return bool(meant) and arguments_seen(["zsh", "-f", "-i"], text, folder) == meant


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_command_pastes(page, tmp_path):
    assert [text for text in commands(page.read_text()) if not pastes(text, tmp_path)] == []


@pytest.mark.parametrize(
    "text", ["make run  # scikit-learn's digits", "make run  # digits", "macml-train data.size=[32,32]"]
)
def test_one_that_does_not_is_caught(text, tmp_path):
    assert (commands(f"```\n{text}\n```"), pastes(text, tmp_path)) == ([text], False)
