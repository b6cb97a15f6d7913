"""Lets SGLang import without the parts of its installation that the targets never touch.

Each of these packages, if absent, becomes an empty stand-in, but only when SGLang's own module
imports it: libraries that merely probe for it must still find it absent.
"""

import importlib.machinery
import sys
import types

PACKAGES = {"compressed_tensors", "gguf", "sentencepiece", "torchvision"}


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
        if not frame.f_globals["__name__"].startswith("sglang"):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Placeholder(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Finder())
