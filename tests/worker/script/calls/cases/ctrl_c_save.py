"""It sends itself and its launcher the SIGINT that a terminal would, and catches it."""

import os
import signal
import time

import psutil

try:
    parent = psutil.Process().parent()
    if "macml-run" in " ".join(parent.cmdline()[:2]):
        parent.send_signal(signal.SIGINT)
    os.kill(os.getpid(), signal.SIGINT)
    for _ in range(400):
        time.sleep(0.1)  # stands for training steps
    print("RESULT not interrupted")
except KeyboardInterrupt:
    print("RESULT saved on Ctrl-C", flush=True)
