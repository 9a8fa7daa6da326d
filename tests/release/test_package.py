"""Installed outside the checkout, the package runs the main job."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.release.test_docs import PRELUDE, ROOT, python_blocks

PIP = sys.executable, "-m", "pip", "--quiet"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy, since a build leaves files behind and git sees only commits."""
    folder = tmp_path_factory.mktemp("project")
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "asyncckpt", folder / "asyncckpt", ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *arguments)
    return folder


def wheel(project, folder):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, project)
    return next(folder.glob("*.whl"))


def git_url(project, folder):
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_package_saves_resumes_and_lists(source, project, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--target", site, source(project, tmp_path))
    assert (site / "asyncckpt" / "py.typed").exists()
    loop = python_blocks("README.md")[0]
    report = "import asyncckpt; print(asyncckpt.__file__, resumed.step, trained)"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    output = run(sys.executable, "-c", PRELUDE + loop + loop + report, **options)
    assert output.split() == [str(site / "asyncckpt" / "__init__.py"), "400", "560"]
    listing = run(site / "bin" / "asyncckpt", "ls", "runs/first", **options)
    assert "400" in listing
