"""The job behind a `Predictor`: answer one batch after another until the caller closes."""

from __future__ import annotations

import json
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from macml.runner.data.predicting.encoding import encode
from macml.runner.data.predicting.prediction_output import as_array
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.protocol import Activity
from macml.runner.worker.assembly.trained_model import load_trained
from macml.runner.worker.guard import Guard
from macml.runner.worker.loop.predict import GuardedPredict


def run(arguments: dict[str, Any], guard: Guard) -> None:
    trained = Path(arguments["run"])
    description = json.loads((trained / file_names.INPUTS).read_text(encoding="utf-8"))
    # An answer that the caller holds cannot be lost, so there is nothing to write.
    predict = GuardedPredict(guard, load_trained(trained, arguments["config"]), save=lambda: True)
    with Client(arguments["socket"], "AF_UNIX") as caller:
        while True:
            guard.link.pulse.beat(Activity.USER_CODE)
            if guard.link.told_to_stop:
                predict.steps.stop()
            if not caller.poll(0.25):
                continue
            try:
                caller.send(as_array(predict(encode(caller.recv(), description)), description))
            except BadInput as error:
                caller.send(error)
            except (EOFError, ConnectionError):
                return
            predict.steps.between()
