"""Lets an engine import without the parts of its installation that the targets never touch.

Each of these packages, if absent, becomes an empty stand-in, but only when the engine's own module
imports it: libraries that merely probe for it must still find it absent.

A package that would import a whole model is left empty, so that its modules import alone.
"""

import importlib.machinery
import sys
import types

PACKAGES = {
    "sglang": (
        *("blake3", "compressed_tensors", "dill", "gguf", "jsonschema", "partial_json_parser"),
        *("referencing", "sentencepiece", "sgl_kernel", "torchvision"),
    ),
    "vllm": ("vllm.vllm_flash_attn._vllm_fa2_C",),
}
EMPTIED = (
    "vllm.models.deepseek_v4",
    "vllm.models.deepseek_v41",
    "vllm.models.deepseek_v41.nvidia.specialized_decode",
)


class Anything(type):
    """A class whose every attribute is another, so that annotations and base classes work."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {})


class Placeholder(types.ModuleType):
    __getattr__ = Anything.__getattr__


def importer(frame):
    return frame.f_globals.get("__name__") or ""


def is_import_machinery(frame):
    """Python's own, or a finder that wraps this one."""
    is_pythons = importer(frame).startswith(("importlib", "_frozen_importlib"))
    return is_pythons or frame.f_code.co_name == "find_spec"


class Finder:
    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while is_import_machinery(frame):
            frame = frame.f_back
        packages = PACKAGES.get(importer(frame).partition(".")[0], ())
        if not any(f"{name}.".startswith(f"{package}.") for package in packages):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Placeholder(spec.name)

    def exec_module(self, module):
        pass


class Emptier:
    def find_spec(self, name, path, target=None):
        spec = name in EMPTIED and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        spec.loader = self
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        pass


sys.meta_path[:] = [Emptier(), *sys.meta_path, Finder()]
