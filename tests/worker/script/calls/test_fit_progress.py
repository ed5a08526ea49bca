from macml.runner.worker.script.calls.fit_progress import FitProgress


def test_the_last_call_of_an_epoch_makes_only_the_steps_that_are_left():
    progress, counts = FitProgress(), []
    progress.begin_epoch(0, epochs=2, steps_per_epoch=10)
    while progress.batch < 10:
        counts.append(progress.steps_in_next_call(4))
        progress.advance(counts[-1])
    assert (counts, progress.step, progress.total_steps) == ([4, 4, 2], 10, 20)


def test_a_call_that_starts_at_a_later_epoch_counts_only_its_own_steps():
    progress = FitProgress()
    progress.begin_epoch(3, epochs=5, steps_per_epoch=10)
    progress.advance(7)
    assert progress.total_steps == 20


def test_data_without_a_length_has_no_total():
    progress = FitProgress()
    progress.begin_epoch(0, epochs=None, steps_per_epoch=None)
    assert (progress.total_steps, progress.steps_in_next_call(4)) == (None, 4)
