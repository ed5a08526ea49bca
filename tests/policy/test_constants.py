import ast

import pytest

from macml.runner.policy.constants import Constants, Replace


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("lr", "lr = @\nout = lr * 2"),
        ("lr", "lr: float = @\ndef f(lr):\n    lr = lr + 1\n    return lr\nout = f(lr), [lr for lr in (7,)]"),
        ("lr", "if __name__ == '__main__':\n    a, lr = 3, @\n    out = a, lr"),
        ("p.lr", "p = {'lr': @, 'n': 2}\nout = p"),
        ("p.a.lr", "p = dict(a={'lr': @})\nout = p"),
        ("p.lr", "p = {}\np['lr'] = @\nout = p"),
        ("C.lr", "class C:\n    lr = @\n    twice = 2 * lr\nout = C.twice"),
        (
            "c.lr",
            "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass C:\n    lr: float = @\nc = C()\nout = c.lr",
        ),
        ("c.lr", "class C:\n    def __init__(self):\n        self.lr = @\nc = C()\nout = c.lr"),
        ("c.lr", "import types\nc = types.SimpleNamespace(lr=@)\nout = c.lr"),
    ],
)
def test_replacing_is_as_editing_by_hand(name, source):
    def out(code):
        exec(compile(code, "s.py", "exec"), names := {"__name__": "__main__"})
        return names["out"]

    original, edited = (
        source.replace("@d", "#d").replace("@", value).replace("#d", "@d") for value in ("1", "5")
    )
    constants = Constants([ast.parse(original)])
    assert constants.assigned_again(name) == []
    assert (
        out(Replace({constants.resolve(name): "5"}).visit(ast.parse(original)))
        == out(edited)
        != out(original)
    )


def test_one_of_a_chain_changes_alone():
    exec(compile(Replace({"b": "5"}).visit(ast.parse("a = b = 1")), "s.py", "exec"), names := {})
    assert (names["a"], names["b"]) == (1, 5)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("lr", "lr = 1\nlr = 2"),
        ("lr", "lr = 1\nlr *= 2"),
        ("lr", "lr = 1\nfor lr in (): pass"),
        ("lr", "if 1: lr = 1\nelse: lr = 2"),
        ("lr", "lr = 1\ndef f():\n    global lr; lr = 2"),
        ("p.lr", "p = {'lr': 1}\ndef f(): p['lr'] = 2"),
        ("p.lr", "p = {'lr': 1}\np.update(lr=2)"),
        ("p.lr", "p = {'lr': 1}\np = load()"),
        ("c.lr", "class C: lr = 1\nc = C()\nc.lr = 2\nc.lr = 3"),
    ],
)
def test_a_second_assignment_is_found(name, source):
    assert len(Constants([ast.parse(source)]).assigned_again(name)) == 2
