"""Every script in experiments/ and benchmarks/ imports, and the quickest run from the command line to their tables."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats

ROOT = Path(__file__).parent.parent
DIRECTORIES = (ROOT / "experiments", ROOT / "benchmarks")
SCRIPTS = sorted(path for directory in DIRECTORIES for path in directory.glob("*.py"))


@pytest.fixture(autouse=True)
def script_import_path(monkeypatch):
    """The scripts are unloaded afterwards, or later studies would send them to workers as the user's modules."""
    for directory in DIRECTORIES:
        monkeypatch.syspath_prepend(directory)
    yield
    for script in SCRIPTS:
        sys.modules.pop(script.stem, None)


@pytest.fixture
def quick_options(tmp_path, monkeypatch):
    """The options of a quick run into `tmp_path`, which are also this process's command line."""
    options = ["--quick", "--output-directory", str(tmp_path), "--cache-directory", str(tmp_path / "cache")]
    monkeypatch.setattr(sys, "argv", ["script", *options])
    return options


def read_table(directory, name, committed_directory):
    """The table `name` in `directory`, which must have the columns of the committed one."""
    table = pandas.read_csv(directory / f"{name}.csv")
    assert list(table) == list(pandas.read_csv(ROOT / committed_directory / f"{name}.csv"))
    return table


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_script_imports(script):
    assert Path(importlib.import_module(script.stem).__file__) == script


def test_scripts_named_by_docs_and_makefile_exist():
    text = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    paths = re.findall(r"python ((?:experiments|benchmarks)/\w+\.py)", text)
    names = re.search(r"^FIGURES := (.+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert paths and names
    assert {ROOT / path for path in paths} | {ROOT / "experiments" / f"{name}.py" for name in names} <= set(SCRIPTS)


def test_tolerance_script_matches_exact_acceptance_rates(tmp_path, quick_options):
    subprocess.run([sys.executable, ROOT / "experiments" / "tolerance.py", *quick_options], check=True, cwd=tmp_path)
    table = read_table(tmp_path, "tolerance", "figures")
    coin, outbreak = table.query("task == 'coin'"), table.query("task == 'outbreak' and not adjusted")
    # Under a uniform prior, the number of heads is uniform on 0 to 20.
    expected = [np.mean(abs(np.arange(21) - 14) <= epsilon) for epsilon in (0, 1, 2, 4, 6, 10, 14)]
    assert coin.acceptance.tolist() == pytest.approx(expected, abs=0.02)
    # At the largest epsilon ABC returns the prior, whose distance from Beta(15, 7) is known.
    posterior, levels = stats.beta(15, 7), np.linspace(0.0005, 0.9995, 1000)
    prior_error = np.sqrt(np.mean((posterior.ppf(levels) - levels) ** 2)) / posterior.std()
    assert coin.error.iloc[0] < 0.2 and coin.error.iloc[-1] == pytest.approx(prior_error, rel=0.05)
    assert len(outbreak) == 3 and outbreak.error.is_monotonic_increasing
    assert (tmp_path / "tolerance.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "tolerance.pdf").read_bytes().startswith(b"%PDF")


def test_diagnostic_power_script_rejects_only_wrong_posteriors(tmp_path, quick_options):
    sys.argv += ["--parts", "alarms"]
    importlib.import_module("diagnostic_power").main()
    table = read_table(tmp_path, "alarms", "benchmarks/tables")
    assert table.test.tolist() == 6 * ["SBC"] + 2 * ["L-C2ST"]
    assert table.rejected.tolist() == [int(name != "exact") for name in table.posterior]
    assert [path.name for path in tmp_path.glob("*.csv")] == ["alarms.csv"]


def test_cache_key_covers_arguments_settings_and_package_source(quick_options, monkeypatch):
    module, calls = importlib.import_module("harness"), []

    def record_call(value):
        calls.append(value)
        return {"value": value}

    quick = module.Harness.from_command_line(None)
    assert [quick.call_cached(record_call, value)["value"] for value in (0.3, 0.3, -0.3)] == [0.3, 0.3, -0.3]
    assert calls == [0.3, -0.3]
    sys.argv.remove("--quick")
    module.Harness.from_command_line(None).call_cached(record_call, 0.3)
    monkeypatch.setattr(module, "hash_package", lambda: "edited")
    quick.call_cached(record_call, 0.3)
    assert calls == [0.3, -0.3, 0.3, 0.3]
