"""On `PYTHONPATH`, this gives every interpreter the module that `PEERLANE_NATIVE` names.

An editable install finds its modules ahead of `sys.path`, so a path alone would not do.
"""

import importlib.util
import os
import sys

NATIVE = os.environ["PEERLANE_NATIVE"]


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "peerlane._native":
            return importlib.util.spec_from_file_location(name, NATIVE)
        return None


sys.meta_path.insert(0, Finder)
