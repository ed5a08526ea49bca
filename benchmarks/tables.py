"""The defaults of data=table and data=series against scikit-learn, on public files, on rows that chose nothing.

python benchmarks/tables.py FOLDER [--only tuned|judged|FILE ...] [--seeds 3] [KEY=VALUE ...]

FOLDER holds the files below: UCI's Adult, Auto MPG, Energy Efficiency, Wine Quality and Beijing PM2.5, De Cock's
Ames housing, IBM's Telco sample, airline passengers, Melbourne temperatures, two share prices and a shop's sales.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from workbench import scratch, verdict

TEST, WINDOW = 0.2, 24


@dataclass(frozen=True)
class Case:
    source: str
    target: str
    tuned: bool
    """Whether the defaults were chosen while looking at this file."""
    unused: tuple = ()
    drop: tuple = ()
    reading: dict = field(default_factory=dict)


CASES = {
    "pollution.csv": Case("series", "pm2.5", False, ("No",)),
    "adult.data": Case("table", "target", False),
    "daily-min-temperatures.csv": Case("series", "Temp", False, ("Date",)),
    "tesla-stock-price.csv": Case("series", "close", False, ("date",), reading={"skiprows": [1]}),
    "winequality-white.csv": Case("table", "quality", False),
    "auto-mpg.data": Case("table", "mpg", False, reading={"sep": r"\s+", "na_values": "?"}),
    "ENB2012_data.xlsx": Case("table", "Y1", False, drop=("Y2",)),
    "telco_ibm.csv": Case("table", "Churn", True, ("customerID",), reading={"na_values": " "}),
    "ames_train.csv": Case("table", "SalePrice", True, ("Id",)),
    "supermarket_Sales.csv": Case(
        "table", "Customer stratification rating", True, ("Invoice ID", "Date", "Time")
    ),
    "Google_Stock_Price_Train.csv": Case("series", "Close", True, ("Date",)),
    "airline-passengers.csv": Case("series", "Passengers", True, ("Month",)),
}


def ours(path, case, seed, folder, overrides):
    """The test score of a real run, in this process, and its seconds."""
    from macml.runner import train

    began = time.monotonic()
    keys = [f"data={case.source}", f"data.path={path}", f"data.target={case.target}", f"data.test={TEST}"]
    keys += [
        f"data.drop=[{','.join(case.drop)}]",
        f"seed={seed}",
        "device=cpu",
        "debug=true",
        "mlflow.enabled=false",
    ]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        metrics = train([*keys, f"hydra.run.dir={folder / f'{path.stem}-{seed}'}", *overrides]).metrics
    return metrics.get("test_accuracy", metrics.get("test_mae")), time.monotonic() - began


def theirs(path, case):
    """The metric, and the trivial, linear and boosted scores. Only the split comes from our code."""
    from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing

    from macml.configs.data_types import Series, Table
    from macml.runner.data import series, table
    from macml.runner.data.source import Request

    load, keys = (series.load, Series) if case.source == "series" else (table.load, Table)
    with contextlib.redirect_stderr(io.StringIO()):
        data = load(keys(path=str(path), target=case.target, test=TEST), Request(32, 0))
    train, test, classifies = data.train.rows, data.test.rows, "classes" in data.description
    frame = pd.read_excel(path) if path.suffix == ".xlsx" else pd.read_csv(path, **case.reading)
    if case.source == "series" and "date" in frame:
        frame = frame.sort_values("date", ignore_index=True)
    x, y = frame.drop(columns=[case.target, *case.unused, *case.drop]), frame[case.target]
    last = np.zeros(len(y))
    if case.source == "series":
        lags = pd.DataFrame({f"lag {lag}": y.ffill().bfill().shift(lag) for lag in range(1, WINDOW + 1)})
        kept = y.notna() & (y.index >= WINDOW)
        x, y, last = lags.join(x.shift(1))[kept], y[kept], lags["lag 1"][kept].to_numpy()
    y = y.to_numpy()
    assert classifies or np.allclose(y, data.train.columns[1][:, 0]), "pandas reads other targets"

    def score(answers):
        return (answers == y[test]).mean() if classifies else np.abs(answers - y[test]).mean()

    def fitted(model, base):
        numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
        labels = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        columns = compose.make_column_transformer(
            (numbers, list(x.select_dtypes("number"))), remainder=labels
        )
        whole = pipeline.make_pipeline(columns, model)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if classifies:
                return score(whole.fit(x.iloc[train], y[train]).predict(x.iloc[test]))
            return score(whole.fit(x.iloc[train], (y - base)[train]).predict(x.iloc[test]) + base[test])

    if classifies:
        trivial = pd.Series(y[train]).mode()[0]
        linear, boosted = (
            linear_model.LogisticRegression(max_iter=500),
            ensemble.HistGradientBoostingClassifier,
        )
    else:
        trivial = last[test] if case.source == "series" else y[train].mean()
        linear, boosted = linear_model.RidgeCV(np.logspace(-2, 4, 13)), ensemble.HistGradientBoostingRegressor
    scores = score(trivial), fitted(linear, last * 0), fitted(boosted(random_state=0), last)
    return "accuracy" if classifies else "MAE", *scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_intermixed_args()
    roles = {name: "tuned" if case.tuned else "judged" for name, case in CASES.items()}
    names = [name for name in CASES if not options.only or {name, roles[name]} & set(options.only)]
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
    os.environ.update(dict.fromkeys(threads, "1"), TF_CPP_MIN_LOG_LEVEL="3")
    met = True
    with (
        scratch() as folder,
        ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool,
    ):
        started = {}
        for name in names:
            case = options.folder.absolute() / name, CASES[name]
            runs = [
                pool.submit(ours, *case, seed, folder, options.overrides) for seed in range(options.seeds)
            ]
            started[name] = runs, pool.submit(theirs, *case)
        print(
            "| file | role | metric | ours (least to most) | trivial | linear | boosting | seconds a run | met |"
        )
        print("|---" * 9 + "|")
        for name, (runs, others) in started.items():
            (scores, seconds), (metric, *rivals) = (
                zip(*(run.result() for run in runs), strict=True),
                others.result(),
            )
            mean = np.mean(scores)
            holds = (
                mean >= max(rivals[:2]) - 0.005 if metric == "accuracy" else mean <= 1.05 * min(rivals[:2])
            )
            met &= bool(holds)
            cells = [name, roles[name], metric, f"{mean:.5g} ({min(scores):.5g} to {max(scores):.5g})"]
            cells += [
                *(f"{each:.5g}" for each in rivals),
                f"{np.mean(seconds):.0f}",
                "yes" if holds else "NO",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    verdict(met)


if __name__ == "__main__":
    main()
