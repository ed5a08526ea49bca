"""`list_runs` for Python programs."""

from __future__ import annotations

import os
from pathlib import Path

from macml.runner.errors import BadInput
from macml.runner.records.catalog import ListedRun, list_folders


def list_runs(folder: str | os.PathLike[str] = ".") -> list[ListedRun]:
    """List the runs and sweeps under a folder, as the command `macml list --json` does.

    Args:
        folder: Where to look. Links and hidden folders below it are not searched.

    Returns:
        One dict for each run or sweep, oldest first, with its `folder`, `kind`, `name`, `status`, `started`,
        `seconds`, `bytes`, `metrics` and `objective`. A live one also has its `progress` and `seconds_left`, and a
        damaged one its `problem`. A run whose supervisor has died has the status "killed".

    Raises:
        BadInput: If `folder` is not a folder.

    Example:

    ```python
    import macml.runner

    macml.runner.train(["train.epochs=1", "hydra.run.dir=runs/first", "mlflow.enabled=false"])
    (run,) = macml.runner.list_runs("runs")
    assert run["status"] == "finished"
    ```
    """
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder.")
    return list_folders(root)
