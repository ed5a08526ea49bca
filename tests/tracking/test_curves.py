from macml.callbacks import events as e
from macml.runner.tracking.curves import Curves


def fit_from(step):
    return e.FitStarted(0, step, 100, 1, 100, 32)


def at(step, loss):
    return e.StepsEnded(step - 10, 10, 0.1, {}, points=((step, {"loss": loss}),))


def losses(*events):
    curves = Curves()
    return [(p.step, p.value) for event in events for p in curves.add(event) if p.name == "loss"]


def test_only_committed_steps_pass_and_a_rollback_leaves_no_trace():
    before = [fit_from(0), at(10, 1.0), e.Committed(10), at(20, 99.0)]
    assert losses(*before) == [(10, 1.0)]
    assert losses(*before, fit_from(10), at(20, 0.5), e.Committed(20)) == [(10, 1.0), (20, 0.5)]


def test_steps_redone_after_a_damaged_checkpoint_are_logged_once():
    events = [
        fit_from(0),
        at(10, 1.0),
        e.Committed(10),
        fit_from(0),
        at(10, 1.0),
        at(20, 0.5),
        e.Committed(20),
    ]
    assert losses(*events) == [(10, 1.0), (20, 0.5)]


def test_the_last_point_is_the_score_of_the_exported_weights():
    assert losses(fit_from(0), at(10, 1.0), e.FitEnded(10, {"loss": 1.0})) == [(10, 1.0)]
    assert losses(fit_from(0), at(10, 1.0), e.FitEnded(10, {"loss": 0.7})) == [(10, 1.0), (11, 0.7)]


def test_a_validation_that_is_made_again_replaces_the_refuted_one():
    refuted = [fit_from(0), e.Committed(10), e.EpochEnded(0, 10, {"loss": 99.0})]
    assert losses(*refuted, fit_from(10), e.EpochEnded(0, 10, {"loss": 1.0}), e.Committed(20)) == [(10, 1.0)]


def test_a_point_that_the_epochs_end_repeats_keeps_the_time_that_a_store_already_has():
    step, curves = at(10, 1.0), Curves()
    events = [fit_from(0), step, e.EpochEnded(0, 10, {"loss": 1.0}, time=step.time + 5), e.Committed(10)]
    assert [p.time for event in events for p in curves.add(event) if p.name == "loss"] == [step.time]
