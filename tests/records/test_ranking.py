from macml.runner.records.ranking import Ranking, Sweep, Trial
from macml.runner.records.story import Summary


def ranked(**scores):
    """Each candidate's val_loss by fold. None is a failed trial."""
    trials, summaries = [], {}
    for name, values in scores.items():
        for fold, value in enumerate(values):
            trials.append(Trial(f"{name}{fold}", {"model.name": name}, name, fold))
            status, metrics = ("failed", {}) if value is None else ("finished", {"val_loss": value})
            summaries[trials[-1].folder] = Summary(status, 0, 1, metrics, None, 0.0, [], "", "")
    return Ranking(Sweep("key", "name", 0.0, ".", {}, [], trials=trials), summaries)


def names(candidates):
    return [candidate.name.removeprefix("name=") for candidate in candidates]


def test_a_steady_lead_on_the_same_folds_is_no_tie_however_wide_the_spread():
    ranking = ranked(noisy=[1.2, 1.9, 3.1], steady=[1.10, 2.11, 3.10], best=[1.0, 2.0, 3.0])
    assert names(ranking.candidates) == ["best", "noisy", "steady"]
    assert names(ranking.tied_with_best()) == ["noisy"]


def test_a_candidate_with_a_missing_fold_is_not_ranked_on_the_others():
    ranking = ranked(nan=[0.1, float("nan")], lucky=[0.1, None], whole=[1.0, 2.0])
    assert names(ranking.candidates) == ["whole", "lucky", "nan"]
    assert [candidate.status for candidate in ranking.candidates] == ["finished", "failed", "diverged"]
