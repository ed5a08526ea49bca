"""Runs scripts as plain `python` does, each in a fork of one process that has already imported TensorFlow."""

import json
import os
import runpy
import subprocess
import sys
import traceback


class ForkingPython:
    def __init__(self, environment):
        options = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
            "text": True,
        }
        self._server = subprocess.Popen([sys.executable, "-B", __file__], env=environment, **options)

    def run(self, folder, script, output, variables):
        """Run `python script > output` in the folder, and return its exit status."""
        print(json.dumps([str(folder), script, str(output), variables]), file=self._server.stdin, flush=True)
        return int(self._server.stdout.readline())

    def close(self):
        self._server.communicate()


def _run_in_this_fork(folder, script, output, variables):
    os.chdir(folder)
    os.environ.update(variables)
    sys.path[0], sys.argv = folder, [script]
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(os.open(f"{output}.errors", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    status = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    import keras  # noqa: F401

    for line in sys.stdin:
        if (child := os.fork()) == 0:
            _run_in_this_fork(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
