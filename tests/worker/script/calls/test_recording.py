"""The parts of a fit call that keep and replay its steps, without a model."""

from types import SimpleNamespace

import numpy as np
import pytest

pytestmark = pytest.mark.tensorflow  # They import it, and run nothing on it.


@pytest.fixture
def new_recording(tmp_path):
    from macml.runner.worker.script.calls.identity import Identity
    from macml.runner.worker.script.calls.recording import Recording, RecordingStorage

    return lambda: Recording(RecordingStorage(tmp_path, print), 0, Identity("", "", "", ""))


def add_step(recording, loss):
    from macml.runner.worker.script.calls.recording import RecordedEntry

    recording.add(RecordedEntry("train", 1, {"loss": loss}))


def replayed(recording, checkpoint):
    assert recording.load(checkpoint)
    played = [recording.replay() for _ in recording.to_replay]
    return [
        (entry.logs["loss"], arrays and {name: int(one) for name, one in arrays.items()})
        for entry, arrays in played
    ]


def test_a_replay_gives_the_entries_up_to_the_checkpoint_with_the_states_that_were_kept(new_recording):
    recording = new_recording()
    for loss in (3.0, 2.0, 1.0, 0.0):
        add_step(recording, loss)
    recording.keep(0, {"w": np.array(10)})
    checkpoint = recording.checkpoint({"w": np.array(30)}, state_at=2, whole=False)
    assert replayed(new_recording(), checkpoint) == [(3.0, {"w": 10}), (2.0, None), (1.0, {"w": 30})]


def test_a_recording_with_a_missing_part_is_not_replayed(new_recording, tmp_path):
    add_step(recording := new_recording(), 1.0)
    checkpoint = recording.checkpoint({}, state_at=0, whole=True)
    next((tmp_path / "steps").iterdir()).unlink()
    assert not new_recording().load(checkpoint)


@pytest.mark.parametrize(("is_read", "kept"), [(False, {"rate": 1}), (True, {"rate": 1, "weights": 2})])
def test_an_epochs_weights_are_kept_only_if_a_callback_has_read_them(new_recording, is_read, kept):
    from macml.runner.worker.script.calls.kept_states import KeptStates

    state = SimpleNamespace(
        capture=lambda: {"rate": np.array(1), "weights": np.array(2)},
        small_part=lambda arrays: {"rate": arrays["rate"]},
        changed_by_steps=lambda ids: {},
        are_small=lambda read: True,
    )
    recording = new_recording()
    states = KeptStates(
        state, SimpleNamespace(recording=recording, callbacks_have_read=lambda *_: None), watch_reads=None
    )
    add_step(recording, 2.0)
    states.note_epoch_end(None)
    if is_read:
        states.note_all_read()
    states.take_in_reads()
    states.leave_epoch_end()
    add_step(recording, 1.0)
    assert replayed(new_recording(), recording.checkpoint({}, state_at=1, whole=True))[0] == (2.0, kept)
