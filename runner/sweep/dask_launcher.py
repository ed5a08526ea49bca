"""`hydra/launcher=dask`: each trial's folder travels to a Dask worker, and comes back when it has ended.

Every machine needs macml-train and its own copy of the project, with `dask worker` started inside it.
"""

from __future__ import annotations

import io
import shutil
import tarfile
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from macml.runner.errors import BadInput
from macml.runner.jobs.config_job import family_of
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.records.project_paths import ProjectPaths
from macml.runner.records.run_folder import shared_folder, store_job, stored_job
from macml.runner.records.stored_source import StoredSource
from macml.runner.records.sweep_folder import stop_marker
from macml.runner.sweep.trial import interrupted_when, run_trial, share_threads

_LOOK_SECONDS = 0.25
_ONE_GPU = {"GPU": 1}


class DaskLauncher(Launcher):
    """A Hydra launcher that runs stored trials on the workers of a Dask cluster."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._how: dict[str, Any] = {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        """Take from the task when to pause and whether to take turns. The stored jobs say all else."""
        self._how = {name: getattr(task_function, name, None) for name in ("pause_at", "takes_turns")}

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Send each trial's folder to the cluster, and unpack it again when the trial has ended."""
        parse = OverridesParser.create().parse_overrides
        places = [{o.key_or_group: str(o.value()) for o in parse(list(each))} for each in job_overrides]
        marker = stop_marker(Path(places[0]["hydra.sweep.dir"]))
        with self._connect() as client:
            import distributed

            stop = distributed.Event(uuid.uuid4().hex, client)
            running = {}
            for number, place in enumerate(places):
                folder = marker.parent / place["hydra.sweep.subdir"]
                _add_the_sweeps_code(folder)
                options = {"resources": _ONE_GPU, "priority": -number, "pure": False}
                running[client.submit(_run_there, _packed(folder), stop.name, self._how, **options)] = folder
            while running:
                time.sleep(_LOOK_SECONDS)
                if marker.exists():
                    stop.set()
                for future in [future for future in running if future.done()]:
                    _gather(future, running.pop(future))
        return [JobReturn(status=JobStatus.COMPLETED) for _ in places]

    def _connect(self) -> Any:
        """Return a client of a cluster that has a worker with a GPU. Raises BadInput."""
        try:
            import distributed
        except ImportError:
            raise BadInput("hydra/launcher=dask needs the dask extra: pip install '.[dask]'.") from None
        try:
            client = distributed.Client(self._address, timeout=self._timeout, set_as_default=False)
            client.wait_for_workers(1, self._timeout)
            if any(
                w["resources"].get("GPU") for w in client.scheduler_info(n_workers=-1)["workers"].values()
            ):
                return client
            client.close()
        except (OSError, TimeoutError, ValueError):
            pass
        raise BadInput(
            f"No Dask worker with a GPU answers at {self._address}. Run `dask scheduler`, and in each machine's "
            f"copy of the project: dask worker {self._address} --resources GPU=1. Then resume this sweep."
        )


def _add_the_sweeps_code(folder: Path) -> None:
    """Give a script's trial its own copy of the stored code, since the sweep's folder does not travel with it."""
    job = stored_job(folder)
    project = ProjectPaths(job.directory)
    if contents := StoredSource(shared_folder(job, folder), project).contents():
        StoredSource(folder, project).replace_all(contents)


def _gather(future: Any, folder: Path) -> None:
    """Unpack a trial that has come back into its folder, or say why it did not run."""
    try:
        packed = future.result()
    except Exception as error:  # The trial stays unfinished, for a resume. The others go on.
        print(f"Trial {folder.name} did not run on the cluster: {error}", flush=True)
        return
    if packed:
        _unpack(packed, folder)
    future.release()


def _run_there(packed: bytes, stop_name: str, how: dict[str, Any]) -> bytes | None:
    """Run a packed trial on a Dask worker, and return its folder packed, or None if the sweep has stopped."""
    import distributed

    stop = distributed.Event(stop_name, distributed.get_client())
    if stop.is_set():
        return None
    share_threads(None)
    with tempfile.TemporaryDirectory(prefix="macml-trial-") as scratch:
        folder = Path(scratch)
        _unpack(packed, folder)
        sent = (folder / file_names.JOB).read_bytes()
        job = stored_job(folder).moved_to(str(Path.cwd()))
        if job.kind.from_config and family_of(job.arguments) != job.traits["family"]:
            raise BadInput(
                f"the model's code in {Path.cwd()} differs from the driver's. Copy it, and resume."
            )
        # A store on the driver's disk is out of reach, so the driver logs the folder afterwards.
        served = job.settings.mlflow.enabled and str(job.settings.mlflow.tracking_uri).startswith("http")
        mlflow = replace(job.settings.mlflow, enabled=served)
        store_job(folder, replace(job, settings=replace(job.settings, mlflow=mlflow)))
        with interrupted_when(stop.is_set) as interrupts:
            run_trial(folder, interrupts, **how)
        (folder / file_names.JOB).write_bytes(sent)
        return _packed(folder)


def _packed(folder: Path) -> bytes:
    """Return a trial's folder as a tar archive."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        # The driver follows the events, so they arrive after all that they speak of.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == file_names.EVENTS):
            archive.add(path, path.name)
    return buffer.getvalue()


def _unpack(packed: bytes, folder: Path) -> None:
    """Replace a folder's files by an archive's. Old ones go last, so that a kill leaves the checkpoints that count."""
    stale = {path for path in folder.rglob("*") if path.is_file()}
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for member in archive:
            path = folder / member.name
            if not path.resolve().is_relative_to(folder.resolve()):
                continue
            if member.isdir():
                path.mkdir(member.mode & 0o777, exist_ok=True)
            elif member.isfile() or member.islnk():
                stale.discard(path)
                with replacing(path, private=True) as scratch, scratch.open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type]
                    scratch.chmod(member.mode & 0o777)
    for path in stale:
        path.unlink()
