"""Gets the report its packages on a machine that has torch and no network.

``python -m benchmarks.gpu.environment wheels 3.12`` gathers wheels for that Python.
Without arguments it makes an environment that adds to the running one.
"""

from __future__ import annotations

import importlib.metadata
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

WHEELS, OVERLAY = Path("wheels"), Path(".tools/gpu")


def requirements() -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    deepspeed = project["optional-dependencies"]["deepspeed"]
    # accelerate asks for the version of transformers as it sets DeepSpeed up.
    return [*project["dependencies"], *deepspeed, "transformers"]


def gather_wheels(python_version: str) -> None:
    """Take the installed versions of all that is needed, but for torch's own needs."""
    from packaging.requirements import Requirement

    versions, wanted = {}, list(map(Requirement, requirements()))
    for each in wanted:
        is_needed = not each.marker or each.marker.evaluate({"extra": ""})
        if is_needed and each.name not in (*versions, "torch"):
            versions[each.name] = importlib.metadata.version(each.name)
            wanted += map(Requirement, importlib.metadata.requires(each.name) or ())
    pins = {name: f"{name}=={version}" for name, version in versions.items()}
    # DeepSpeed has no wheel. Built without its C++ operators, one suits any Python.
    _pip(sys.executable, "wheel", "--no-deps", "-w", WHEELS, pins.pop("deepspeed"))
    binary = ["--only-binary=:all:", f"--python-version={python_version}"]
    _pip(sys.executable, "download", "--no-deps", "-d", WHEELS, *binary, *pins.values())


def make_overlay() -> None:
    """Leave the running environment as it is, and install what it lacks beside it."""
    venv.create(OVERLAY, clear=True, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": OVERLAY})
    folders = (path for path in sys.path if path.endswith("-packages"))
    Path(packages, "outer.pth").write_text("\n".join(folders))
    offline = ["--no-index", "--find-links", WHEELS] if WHEELS.is_dir() else []
    _pip(OVERLAY / "bin/python", "install", *offline, *requirements())


def _pip(python: object, *arguments: object) -> None:
    command = [python, "-m", "pip", "--quiet", *arguments]
    subprocess.run(list(map(str, command)), check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        gather_wheels(sys.argv[2])
    else:
        make_overlay()
