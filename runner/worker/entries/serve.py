"""The job behind a `Predictor`: answer one batch after another until the caller closes."""

from __future__ import annotations

import json
import time
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from macml.callbacks.events import CheckpointSaved
from macml.runner.data.predicting.encoding import encode
from macml.runner.data.predicting.prediction_output import as_array
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.protocol import Activity
from macml.runner.worker.assembly.trained_model import load_trained
from macml.runner.worker.guard import Guard
from macml.runner.worker.link import Stop
from macml.runner.worker.loop.predict import GuardedPredict

_PROGRESS_SECONDS = 5.0


def run(arguments: dict[str, Any], guard: Guard) -> None:
    trained = Path(arguments["run"])
    description = json.loads((trained / file_names.INPUTS).read_text(encoding="utf-8"))
    predict = GuardedPredict(guard, load_trained(trained, arguments["config"]))
    told_at = float("-inf")
    with Client(arguments["socket"], "AF_UNIX") as caller:
        while True:
            guard.link.pulse.beat(Activity.USER_CODE)
            if guard.link.told_to_stop:
                raise Stop
            if not caller.poll(0.25):
                continue
            try:
                caller.send(as_array(predict(encode(caller.recv(), description)), description))
            except BadInput as error:
                caller.send(error)
            except (EOFError, ConnectionError):
                return
            if time.monotonic() - told_at > _PROGRESS_SECONDS or guard.link.told_to_stop:
                # An answer that the caller holds cannot be lost, so it counts as saved.
                predict.flush()
                guard.report(CheckpointSaved(predict.step, 0.0, trusted=True))
                told_at = time.monotonic()
