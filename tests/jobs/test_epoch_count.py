"""Where a script's epochs come from, and which of its own options a swept name stands for."""

import argparse
import ast

import pytest

from macml.runner import BadInput
from macml.runner.jobs.epoch_count import find_epoch_source
from macml.runner.jobs.script_flags import find_flags, with_flags

FLAG = "parser.add_argument('--epochs')\n"
TRAIN = "def train(n):\n  model.fit(x, epochs=n)\n"


def source_of(script):
    found = find_epoch_source({"s.py": [ast.parse(script)]}, "s.py")
    return found.constant or (found.flag.option if found.flag else "fit")


@pytest.mark.parametrize(
    ("script", "source"),
    [
        ("model.fit(x, y, epochs=3)", "fit"),
        ("rate = CosineDecay(0.1, 3)\nmodel.fit(x, y, 32, 3)", "fit"),
        ("model.fit(x, epochs=config['epochs'])", "fit"),
        ("N = 3\nprint(f'{N} epochs')\nmodel.fit(x, epochs=N)\nplot(range(N))", "N"),
        ("N = 3\ndef plot(): range(N)\nmodel.fit(x, epochs=N)\nplot()", "N"),
        ("params = {'n': 3}\nmodel.fit(x, epochs=params['n'])", "params.n"),
        (f"N = 3\n{TRAIN}train(N)\nplot(range(N))", "N"),
        (f"{FLAG}model.fit(x, epochs=args.epochs)", "--epochs"),
        (f"{FLAG}{TRAIN}count = args.epochs\ntrain(count)", "--epochs"),
    ],
)
def test_the_number_is_put_where_the_script_takes_it_from(script, source):
    assert source_of(script) == source


@pytest.mark.parametrize(
    "script",
    [
        "N = 3\nrate = CosineDecay(0.1, N * 10)\nmodel.fit(x, epochs=N)",
        "N = 3\ndef rate(epoch): return 1 - epoch / N\nmodel.fit(x, epochs=N, callbacks=[Scheduler(rate)])",
        f"N = 3\nrate = CosineDecay(0.1, N)\n{TRAIN}train(N)",
        f"{FLAG}rate = CosineDecay(0.1, args.epochs)\nmodel.fit(x, epochs=args.epochs)",
        "def train(n):\n  rate = CosineDecay(0.1, n)\n  model.fit(x, epochs=n)\ntrain(3)",
        "rate = CosineDecay(0.1, config['epochs'])\nmodel.fit(x, epochs=config['epochs'])",
        "A = 1\nB = 2\nrate = CosineDecay(0.1, B)\nmodel.fit(x, epochs=A + B)",
        "class Decay:\n  def on_epoch_end(self): self.params['epochs']\nmodel.fit(x, epochs=3)",
        "model.fit(x, epochs=config['epochs'])\nplot(range(config['epochs']))",
        "model.fit(x, **options)",
    ],
)
def test_a_number_that_shapes_anything_else_is_refused(script):
    with pytest.raises(BadInput, match="start a new run"):
        source_of(script)


OPTIONS = """
parser.add_argument("-b", "--batch-size", type=int)
parser.add_argument("--rate", dest="lr", type=float)
parser.add_argument("--units", type=int, nargs="+")
parser.add_argument("--augment", action="store_true")
parser.add_argument("--no-bias", dest="bias", action="store_false")
parser.add_argument("--norm", action=argparse.BooleanOptionalAction, default=True)
"""


@pytest.mark.parametrize("switch", [True, False])
def test_argparse_reads_back_the_swept_values(switch):
    parser, flags = argparse.ArgumentParser(), find_flags([ast.parse(OPTIONS)])
    exec(OPTIONS, {"parser": parser, "argparse": argparse})
    values = {"batch_size": 8, "lr": -1e-05, "units": [4, 2]} | dict.fromkeys(
        ("augment", "bias", "norm"), switch
    )
    argv = with_flags(["-b", "1", "--augment"], [(flags[name], value) for name, value in values.items()])
    assert vars(parser.parse_args(argv)) == values


def test_absl_reads_back_the_swept_values():
    from absl import flags

    code = "flags.DEFINE_list('units', [], '', flag_values=own); flags.DEFINE_bool('norm', True, '', flag_values=own)"
    own, found = flags.FlagValues(), find_flags([ast.parse(code)])
    exec(code, {"flags": flags, "own": own})
    own(with_flags(["s.py"], [(found["units"], [4, 2]), (found["norm"], False)]))
    assert (own.units, own.norm) == (["4", "2"], False)
