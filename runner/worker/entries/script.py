"""The script job: run an unchanged program as `python` would, with its steps guarded."""

from __future__ import annotations

import sys
import threading
from typing import Any

from macml.callbacks.events import EpochEnded, Event, FitStarted, LeftUnchecked, Notice, VariablesRead
from macml.runner import machine
from macml.runner.records.run_folder import shared_folder
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.link import Link, Stop, overhear
from macml.runner.worker.script.files.watching import watch_script
from macml.runner.worker.script.running import children, programs, stdin
from macml.runner.worker.script.running.built_in_names import BuiltInNames
from macml.runner.worker.script.running.ctrl_c import CtrlC
from macml.runner.worker.script.running.libraries import Libraries


def run(arguments: dict[str, Any], guard: Guard) -> None:
    """Run the user's program to its end, and then check and export what it has trained."""
    job = guard.assignment.job
    watched = watch_script(guard, arguments)
    names = BuiltInNames(arguments.get("built_in", {}), guard.link)
    ctrl_c = CtrlC(guard.link, lambda: libraries.calls is not None and libraries.calls.can_save)
    libraries: Libraries = Libraries(
        guard, arguments["seed"], watched.files, names, ctrl_c.raise_if_held_back
    )
    if not guard.settings.debug:
        ctrl_c.listen()
        children.keep_off_the_gpu()
    libraries.watch()
    # Each trial of a sweep reads the same input.
    stdin.record_and_replay(shared_folder(job, guard.folder), watched.files.inputs.note_stdin)
    if (epochs := guard.assignment.pause_at) is not None:
        _pause_after(epochs, guard.link)
    try:
        programs.run(arguments, watched.code, guard.folder, guard.link)
    except KeyboardInterrupt:
        raise Stop from None
    except FileExistsError as error:
        watched.leftovers.note_use(str(error.filename))
        raise
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    if not guard.settings.debug:
        threading._shutdown()  # type: ignore[attr-defined]  # The script's own threads are part of its work.
    names.finish()
    if libraries.calls is not None:
        libraries.calls.finish()
        try:
            libraries.calls.export_trained_model()
        except Exception as error:  # The script has finished, and our copy of its model is an extra.
            guard.report(Notice(f"model.keras is not written: {str(error).strip()[:200]}"))
    has_no_gpu = libraries.calls is None and ("tensorflow" not in sys.modules or not machine.plugins())
    if has_no_gpu or (guard.plan.engine == "mlx" and not _has_used_mlx(guard)):
        guard.switch_to_cpu()
    if not (libraries.has_other_backend or (libraries.calls and libraries.calls.has_stepped)):
        guard.report(
            LeftUnchecked(
                "the script's own process made no step with Keras or tf.function, so nothing was checked (the "
                "processes that it starts compute on the CPU)"
            )
        )
    if "swept" in arguments:
        guard.report(
            VariablesRead(programs.top_level_numbers(arguments["objective"]), arguments["objective"])
        )
    stdin.forget(guard.folder)


def _has_used_mlx(guard: Guard) -> bool:
    """Return whether any of the script's models has made a step under MLX."""
    if not guard.has_backend or "torch" in guard.backend.versions():
        return False
    from macml.runner.worker.backends.tensorflow.backend import (
        tensorflow_of,  # The script has imported TensorFlow.
    )

    return tensorflow_of(guard).mlx.has_moved_a_model


def _pause_after(epochs: int, link: Link) -> None:
    """Stop the first fit call after so many epochs.

    The next step is still made, so the checkpoint follows validation.
    """
    planned = 0

    def on_event(event: Event) -> None:
        nonlocal planned
        if isinstance(event, FitStarted):
            planned = 0 if event.fit else event.epochs
        elif isinstance(event, EpochEnded) and epochs <= event.epoch + 1 < planned:
            link.told_to_stop = True

    overhear(link, on_event)
