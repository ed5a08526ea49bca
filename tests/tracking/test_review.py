"""What someone finds the morning after: the MLflow UI, the model, and the users' own words."""

import html
import json
import re
import shutil
import subprocess
import sys
import urllib.request

import pandas as pd
import pytest

from harness import custom, environment, finish, free_port, results, serving, start, train

pytestmark = pytest.mark.tensorflow

LOAD = """
import json, sys, keras, mlflow, numpy as np
x = np.random.default_rng(0).random((2, 8, 8, 1), "float32")
logged = mlflow.pyfunc.load_model(sys.argv[1])
right = keras.activations.softmax(keras.models.load_model("run/model.keras")(x))
np.testing.assert_allclose(logged.predict(x).filter(like="probability"), right, atol=1e-5)
flavor = mlflow.keras if keras.__version__ >= "3" else mlflow.tensorflow
np.testing.assert_allclose(flavor.load_model(sys.argv[1])(x), logged.get_raw_model()(x), atol=1e-5)
print(json.dumps([x.tolist(), logged.predict(x).to_dict("records")]))
"""


@pytest.mark.full
@pytest.mark.legacy
def test_a_moved_project_is_mended_and_its_model_loads_and_serves(tmp_path, monkeypatch):
    first = train(tmp_path / "before", "train.epochs=1")
    run_id, register = (
        first.summary["mlflow_run_id"],
        "import mlflow, sys; mlflow.register_model(sys.argv[1], 'mine')",
    )
    subprocess.run([sys.executable, "-c", register, f"runs:/{run_id}/model"], cwd=first.cwd, check=True)
    cwd = (tmp_path / "before").rename(tmp_path / "after")
    run = finish(start(cwd, "log=run"), cwd)
    assert (run.exit_status, len(run.mlflow_runs()), (tmp_path / "before").exists()) == (0, 1, False), (
        run.screen
    )
    assert {"report.html", "config.yaml", "logs"} <= {file.path for file in run.mlflow.list_artifacts(run_id)}

    uri, port = "models:/mine/1", free_port()
    loaded = subprocess.check_output([sys.executable, "-c", LOAD, uri], cwd=cwd, env=environment(cwd))
    x, expected = json.loads(loaded.splitlines()[-1])
    monkeypatch.setenv("PATH", f"{sys.executable.rpartition('/')[0]}:/usr/bin:/bin")
    serve = ["models", "serve", "-m", uri, "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    with serving(cwd, "mlflow", *serve, port=port):
        body, headers = json.dumps({"inputs": x}).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
        ) as answer:
            assert json.load(answer)["predictions"][0] == pytest.approx(expected[0], abs=1e-5)


WORDS = ["<script>alert(1)</script>", "${oc.env:HOME}", "[bold]x", "__name__", "=1+1"]


def test_the_users_words_stay_text_everywhere(tmp_path):
    words = " ".join(WORDS)
    table = pd.DataFrame({words: "", "x": range(50), "=2+2": WORDS * 10})
    table.to_csv(tmp_path / "t.csv", index=False)
    escaped = words.replace("${", "\\${")
    job = [
        "data=table",
        "data.path=t.csv",
        "data.target='=2+2'",
        "train.epochs=1",
        f"mlflow.run_name='{escaped}'",
    ]
    run = train(tmp_path, *job)
    assert (run.exit_status, words in run.screen) == (0, True), run.screen

    report = (run.folder / "report.html").read_text()
    assert ("<script>" in report, report.count("&lt;script&gt;alert(1)") >= 3) == (False, True)
    assert all(word in report for word in WORDS[1:])
    (logged,) = run.mlflow_runs()
    assert (logged.info.run_name, logged.data.params["data.target"]) == (words, "=2+2")

    finish(start(tmp_path, "run=run", "input=t.csv", "output=out.csv", program="macml-predict"), tmp_path)
    predicted = pd.read_csv(tmp_path / "out.csv")
    assert {f"probability_{word}" for word in WORDS} <= set(predicted.columns)
    assert set(predicted["class"]) <= {*WORDS[:-1], "'=1+1"}


@pytest.mark.full
def test_a_browser_finds_the_run_that_fell_back(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    job = [*custom("misbehaves"), "model.how=healthy,crashes", "train.epochs=3", "train.jit_compile=false"]
    sweep = finish(start(tmp_path, "-m", "hydra.sweep.dir=run", *job, faults={}), tmp_path)
    assert sorted(row["device"] for row in results(sweep.folder)) == ["cpu", "gpu"], sweep.screen
    port = free_port()
    with (
        serving(tmp_path, "mlflow", "ui", "--workers", 1, "--host", "127.0.0.1", "--port", port, port=port),
        sync_playwright() as playwright,
    ):
        expect.set_options(timeout=120_000)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1500, "height": 1000})
        page.set_default_timeout(120_000)
        link = re.search(r'http://127.0.0.1:5001([^"]+)', (sweep.folder / "report.html").read_text())[1]
        page.goto(f"http://127.0.0.1:{port}{html.unescape(link)}")
        expect(page.get_by_role("link", name="how=")).to_have_count(2)
        expect(page.get_by_text("Sort: val_loss")).to_be_visible()
        page.screenshot(path=tmp_path / "trials.png")

        page = browser.new_page(viewport={"width": 1500, "height": 1000})
        page.set_default_timeout(120_000)
        page.goto(f"http://127.0.0.1:{port}/#/experiments/1/runs?workflowType=machine_learning")
        expect(page.get_by_role("link", name="Sweep of")).to_be_visible()
        search = page.get_by_placeholder("metrics.rmse")
        search.fill("tags.faults LIKE '%native_crash%'")
        search.press("Enter")
        expect(page.get_by_text("2 matching runs")).to_be_visible()
        page.get_by_role("gridcell", name="Sweep of").get_by_role("button").click()
        expect(page.get_by_role("link", name="how=crashes")).to_be_visible()
        expect(page.get_by_role("link", name="how=healthy")).to_have_count(0)

        page.get_by_role("link", name="how=crashes").click()
        expect(page.get_by_text("Moving to the CPU, and")).to_be_visible()
        expect(page.get_by_text("<script>__name__ [bold]").first).to_be_visible()
        page.screenshot(path=tmp_path / "overview.png")
        page.get_by_role("tab", name="Model metrics").click()
        expect(page.get_by_role("heading", name="on_gpu")).to_be_visible()
        expect(page.locator(".js-plotly-plot .scatterlayer path.js-line").first).to_be_attached()
        page.screenshot(path=tmp_path / "curves.png")
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("report.html").first.click()
        expect(page.frame_locator("iframe").get_by_role("heading", name="Faults")).to_be_visible()
        page.screenshot(path=tmp_path / "report.png")
