from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize(
    ("monitor", "direction", "kept", "guessed"),
    [
        *((name, "auto", 1.0, False) for name in ("val_loss", "val_perplexity", "val_nll", "val_wer")),
        ("val_accuracy", "auto", 3.0, False),
        ("val_power", "auto", 3.0, True),
        ("val_power", "min", 1.0, False),
        ("val_loss", "max", 3.0, False),
    ],
)
def test_the_best_epoch_is_kept(monitor, direction, kept, guessed, capsys):
    from macml.runner.worker.training.scoring.keep_best import KeepBest

    weights, callback = [0.0], KeepBest(monitor, direction)
    callback.set_model(SimpleNamespace(metrics=[], get_weights=weights.copy, set_weights=weights.extend))
    for epoch, weights[0] in enumerate([2.0, 1.0, 3.0, 2.5]):
        callback.on_epoch_end(epoch, {monitor: weights[0]})
    callback.on_train_end()
    assert weights[-1] == kept
    assert ("train.direction" in capsys.readouterr().err) == guessed
