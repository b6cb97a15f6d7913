"""Lets an engine import without the parts of its installation that top-k never touches.

Each package in $DSV4_PLACEHOLDERS becomes an empty stand-in, but only when an engine's own module
imports it: libraries that merely probe for it must still find it absent.
"""

import importlib.machinery
import os
import sys
import types

PACKAGES = set(os.environ.get("DSV4_PLACEHOLDERS", "").split())


class Anything(type):
    """A class whose every attribute is another, so that annotations and base classes work."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {})


class Placeholder(types.ModuleType):
    __getattr__ = Anything.__getattr__


class Finder:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in PACKAGES:
            return None
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        if not frame.f_globals["__name__"].startswith(("sglang", "vllm")):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Placeholder(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Finder())
