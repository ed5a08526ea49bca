"""Loads the MPS test device just before `torch._C`, which looks for a device only once."""

import ctypes
import os
import sys


class LoadsTheDevice:
    def find_spec(self, name, path=None, target=None):
        if name == "torch._C":
            ctypes.CDLL(os.environ["TEST_MPS_LIBRARY"], ctypes.RTLD_GLOBAL)


sys.meta_path.insert(0, LoadsTheDevice())
