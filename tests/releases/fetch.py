"""Unpacks engines' releases, without their dependencies, one folder for each.

python fetch.py FOLDER vllm==0.28.0 flashinfer-python==0.6.18
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def fetch(root, requirement):
    name, _, version = requirement.partition("==")
    folder = root / f"{name.removesuffix('-python')}-{version or 'newest'}"
    if folder.exists():
        return
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        subprocess.run([sys.executable, "-m", "pip", *download, requirement], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(Path(scratch, "unpacked"))
        Path(scratch, "unpacked").rename(folder)  # only when whole


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for argument in sys.argv[2:]:
        fetch(Path(sys.argv[1]), argument)
