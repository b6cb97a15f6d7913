"""A script imports this first, to run Triton kernels as the CPU lane does."""

import importlib
import os

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # read as Triton is imported
importlib.import_module(".interpreter", __package__).repair()
