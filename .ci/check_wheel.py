"""Build a wheel, install it outside the checkout, make it read-only, and run a comparison from an empty directory.

The new environment borrows its dependencies from this one, as torch takes minutes to install.
"""

import csv
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    source, environment, empty = directory / "source", directory / "environment", directory / "empty"
    shutil.copytree(ROOT / "sbicompare", source / "sbicompare", ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", directory, source], check=True)
    venv.create(environment)
    paths = sysconfig.get_paths("venv", {"base": str(environment), "platbase": str(environment)})
    scripts, packages = Path(paths["scripts"]), Path(paths["purelib"])
    subprocess.run([*pip, "--python", environment, "install", "--no-deps", *directory.glob("*.whl")], check=True)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    installed = sorted((packages / "sbicompare").rglob("*"))
    for path in installed:
        path.chmod(0o555)
    empty.mkdir()
    arguments = ["compare", "seit4l-3", "--methods", "prior,rejection-abc,npe", "--budget", "500", "--datasets", "20"]
    variables = os.environ | {"SBICOMPARE_CACHE": str(directory / "cache")}
    if os.access(packages / "sbicompare" / "models" / "__pycache__", os.W_OK):
        # Root ignores permissions, so numba would not move its cache away as it does for other users.
        variables["NUMBA_CACHE_DIR"] = str(directory / "numba")
    subprocess.run([scripts / "sbicompare", *arguments], cwd=empty, env=variables, check=True)
    with (empty / "runs" / "seit4l-3" / "results.csv").open(encoding="utf-8") as results:
        scores = {row["method"]: float(row["c2st"]) for row in csv.DictReader(results)}
    assert scores["pmmh"] < 0.55 and scores["npe"] < scores["prior"], scores
    assert sorted((packages / "sbicompare").rglob("*")) == installed, "It wrote into its own directory."
