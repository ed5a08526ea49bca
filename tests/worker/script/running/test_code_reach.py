"""Which edits can have acted by the end of a call. `fit()` marks the call, and `A` the value that is edited."""

import ast
import inspect

import pytest

from macml.runner.worker.script.running.code_reach import CodeReach, StackEntry


def digests(script, helper):
    """Really runs the script up to its last `fit()`, so that the stack is Python's own."""
    stacks = []

    def fit(*_):
        frames = [one for one in reversed(inspect.stack(0)) if one.filename in ("s.py", "helper.py")]
        stacks.append([StackEntry(one.filename, one.lineno, one.function) for one in frames])

    names = {"fit": fit, "A": 1, "B": 2, "Base": object, "register": id, "run": lambda main: main()}
    exec(compile(helper, "helper.py", "exec"), names)
    exec(compile(script.replace("import helper", "pass"), "s.py", "exec"), names)
    trees = {"s.py": ast.parse(script)} | ({"helper.py": ast.parse(helper)} if helper else {})
    return CodeReach(trees, stacks[-1]).digests()


def edit_counts(code):
    script, _, helper = code.partition("\n#helper\n")
    return digests(script, helper) != digests(script.replace("A", "B"), helper.replace("A", "B"))


HARMLESS = {
    "after the call": "fit()\nprint(A)",
    "a comment": "x = 1  # A\nfit()",
    "a function that only later code names": "def plot(): return A\nfit()\nplot()",
    "a function that only such a function names": "def a(): return A\ndef plot(): a()\nfit()\nplot()",
    "a new function": "def fA(): pass\nfit()",
    "the rest of main": "def main():\n  fit()\n  print(A)\nif True:\n  main()",
    "the rest of a main that a library calls": "def main():\n  fit()\n  print(A)\nrun(main)",
    "the rest of a with or a try": "try:\n  fit()\n  A\nexcept KeyError:\n  A\nfinally:\n  A",
    "the other branch": "if True:\n  fit()\nelse:\n  A",
    "after the loop": "for _ in 'ab':\n  fit()\nA",
    "a method of a plain class": "class T:\n  def go(s): fit()\n  def plot(s): A\nt = T()\nt.go()\nt.plot()",
    "an imported function that is not yet used": "import helper\nfit()\nplot()\n#helper\ndef plot(): A",
    "the rest of a module's function": "import helper\ntrain()\n#helper\ndef train():\n  fit()\n  A",
}
COUNTING = {
    "before the call": "x = A\nfit()",
    "in the call": "fit(\n  A,\n)",
    "a function that the call is given": "def loss(): return A\nfit(loss)",
    "a function that such a function names": "def a(): return A\ndef loss(): a()\nfit(loss)",
    "a method that Keras calls": "class M(Base):\n  def test_step(s): A\nfit(M)",
    "a method of a mixin": "class Mix:\n  def test_step(s): A\nclass M(Mix, Base): pass\nfit(M)",
    "a method that a library may call": "class T:\n  def transform(s): A\nfit(T)",
    "later in a loop": "for _ in 'ab':\n  fit()\n  A",
    "later in a function inside a loop": "def go():\n  fit()\n  A\nfor _ in 'ab':\n  go()",
    "later in a function inside a comprehension": "def go():\n  fit()\n  A\n[go() for _ in 'ab']",
    "later in a function that ran before": "def go():\n  fit()\n  A\ngo()\ngo()",
    "later in a function with another name": "def go():\n  fit()\n  A\nf = go\nf()\nf()",
    "later in a constructor that ran before": "class T:\n  def __init__(s):\n    fit()\n    A\nT()\nT()",
    "a function that is looked up by a string": "def loss(): A\nfit('loss')",
    "a function that is looked up by a computed name": "def loss(): A\nfit(globals()['lo' + 'ss'])",
    "a function that registers itself": "@register\ndef loss(): A\nfit()",
    "a default that is computed at once": "def plot(x=str(A)): pass\nfit()",
    "a module that a library has loaded": "fit()\n#helper\ndef build(): A",
    "a module's constant": "import helper\nfit()\n#helper\nx = A",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_an_edit_to_code_that_cannot_have_run_is_harmless(name):
    assert not edit_counts(HARMLESS[name])


@pytest.mark.parametrize("name", COUNTING)
def test_an_edit_to_code_that_may_have_run_counts(name):
    assert edit_counts(COUNTING[name])
