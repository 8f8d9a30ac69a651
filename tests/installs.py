"""adamk installed away from the checkout, into an environment that borrows this one's other packages."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def outside_environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")}


def run(command, cwd):
    done = subprocess.run(command, cwd=cwd, env=outside_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build_wheel(folder):
    pytest.importorskip("hatchling", reason="building the wheel needs the dev extra")
    run([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder], ROOT)
    (path,) = folder.glob("*.whl")
    return path


def git_url(folder):
    """Of a repository with the source as it is now, committed or not."""
    for name in ("adamk", "conf"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*author, "commit", "-m", "Source")):
        run(["git", *words], folder)
    return f"git+{folder.as_uri()}"


def install(source, home):
    """Makes an environment in `home`, and gives its folder of programs."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    for borrowed in Path(sysconfig.get_path("purelib")).iterdir():
        if "adamk" not in borrowed.name:
            (packages / borrowed.name).symlink_to(borrowed)
    python = home / "bin" / "python"
    # Without --no-deps, pip could replace a borrowed package through its link.
    run([python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", source], home)
    where = run([python, "-c", "from adamk.presets import CONF; print(CONF)"], home)
    assert Path(where.strip()) == packages.resolve() / "adamk" / "conf"
    return home / "bin"
