"""ipykernel's own shell, run in the worker's process with no kernel around it.

The guard must share a process with the notebook's code, so there are no sockets and no client. The shell sends the
messages of Jupyter's protocol as it always does, and a session of ours adds them to the stored notebook. Its magics,
its pager and its environment are thus those of a real kernel.
"""

from __future__ import annotations

import os
import pydoc
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ipykernel import zmqshell
from jupyter_client.session import Session
from traitlets.config import Config

from macml.callbacks.patching import wrap
from macml.runner.policy.pasted_log import COLOUR
from macml.runner.worker.script.running.notebook_outputs import Outputs


class ZMQInteractiveShell(zmqshell.ZMQInteractiveShell):
    """A kernel's shell that opens no window. Libraries such as pandas and rich know a notebook by this class's name."""

    has_exited = False

    def enable_gui(self, gui: Any = None) -> None:
        """Start no event loop, since there is no window."""

    def enable_matplotlib(self, gui: str | None = None) -> Any:
        """Draw figures inline, whichever back end `%matplotlib` names."""
        return super().enable_matplotlib("inline")

    def ask_exit(self) -> None:
        """Note that `exit()` was called. As under Jupyter, the running cell goes on to its end."""
        self.has_exited = not self.keepkernel_on_exit


class _RecordingSession(Session):
    """Takes the messages that a kernel would send to its client, and everything that is printed."""

    def __init__(self, outputs: Outputs) -> None:
        """Add to `outputs` from now on."""
        super().__init__()
        self._outputs = outputs
        self._echoing = threading.local()
        for name in ("stdout", "stderr"):
            wrap(getattr(sys, name), "write", self._recording(name))

    def _recording(self, name: str) -> Callable[..., int]:
        """Return a wrapper for the `write` method of the stream with this name."""

        def write(stock: Callable[[str], int], text: str) -> int:
            """Write the text, and add it to the cell's outputs unless it only echoes one of them."""
            count = stock(text)
            if not getattr(self._echoing, "now", False):
                self._outputs.write(name, text)
            return count

        return write

    def send(self, stream: Any, msg_or_type: Any, content: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Apply one message to the stored notebook, as a client would."""
        message = msg_or_type if isinstance(msg_or_type, dict) else self.msg(msg_or_type, content)
        kind = message["msg_type"]
        content = message["content"]
        if kind == "clear_output":
            self._outputs.clear(content["wait"])
        elif kind == "error":
            self._outputs.add(kind, **content)
        elif kind == "execute_result":
            count = self._outputs.execution_count
            self._outputs.add(kind, **content | {"execution_count": count})
            self.echo(content["data"], f"Out[{count}]: ")
        elif kind in ("display_data", "update_display_data"):
            is_update = kind == "update_display_data"
            name = content["transient"].get("display_id")
            self._outputs.display(content["data"], content["metadata"], name, is_update)
            if not is_update:
                self.echo(content["data"])
        return message

    def echo(self, data: Mapping[str, Any], prefix: str = "") -> None:
        """Print the plain text of an output, where a figure has only its name, without storing it a second time."""
        self._echoing.now = True
        try:
            if "text/plain" in data:
                print(prefix + COLOUR.sub("", data["text/plain"]))
        finally:
            self._echoing.now = False


def start_shell(outputs: Outputs) -> Any:
    """Return a shell that is set up as a kernel's is, and whose outputs go to `outputs` and to stdout."""
    session = _RecordingSession(outputs)
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    shell: Any = ZMQInteractiveShell.instance(config=config)
    shell.displayhook.session = session
    shell.display_pub.session = session
    shell.extension_manager.load_extension("storemagic")
    # A kernel has no terminal, so `help` prints. Here there may be one, on which it would wait for a key.
    pydoc.pager = pydoc.plainpager
    os.environ["MANPAGER"] = "cat"
    _follow_the_working_folder()

    def show_pages(result: Any) -> None:
        """Print what `name?` and `%less` have sent to the pager, which Jupyter shows and does not store."""
        for payload in shell.payload_manager.read_payload():
            if payload["source"] == "page":
                session.echo(payload["data"])
        shell.payload_manager.clear_payload()

    shell.events.register("post_run_cell", show_pages)
    return shell


def _follow_the_working_folder() -> None:
    """Make imports look in the working folder, wherever `%cd` takes it, and then in the notebook's own.

    As in a kernel, both come after the standard library and before the installed packages.
    """
    notebook_folder = sys.path.pop(0)
    installed = sysconfig.get_path("purelib")
    place = sys.path.index(installed) if installed in sys.path else 0
    sys.path[place:place] = ["", notebook_folder]
