"""`sbicompare forecast`, and the trajectories in a run directory."""

import json
from datetime import date
from pathlib import Path

import pandas
import pytest
from matplotlib.figure import Figure

import sbicompare as sc
from sbicompare import plots
from sbicompare.cli import main
from sbicompare.data.units import convert_date_to_time, convert_time_to_date, extend_times

MODEL = """
    [priors]
    rate = "Uniform(1, 9)"
    [derived]
    wait = "{}"
    [initial]
    X = 0
    [transitions]
    arrival = "-> X : rate"
    [observe]
    "=1+1" = "Exact(arrival)"
    [simulation]
    method = "tau-leap"
    step = 1
    [data]
    unit = "week"
"""
DATA = "date,=1+1\n2024-12-17,4\n2024-12-24,6\n"
COMMAND = ["forecast", "model.toml", "--data", "data.csv", "--horizon", "2", "--draws", "300"]


@pytest.fixture
def make_task(model, tmp_path, monkeypatch):
    """Writes model.toml, with this formula for `wait`, and data.csv into the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text(DATA)
    return lambda formula="1 / rate": model(MODEL.format(formula), "data.csv")


def test_forecast_table(make_task, tmp_path, capsys):
    task = make_task()
    (tmp_path / "draws.csv").write_text("rate,weight\n5,1\n9,0\n")
    (tmp_path / "notes.csv").write_text("mine\n")
    for options, message in (
        (["--out", "data.csv", "--overwrite"], "or an input"),
        (["--out", "draws.csv", "--overwrite"], "or an input"),
        (["--out", "notes.csv"], "is not from a forecast"),
        (["--method", "prior"], "not both"),
    ):
        assert main([*COMMAND, "--posterior", "draws.csv", *options]) == 2 and message in capsys.readouterr().err
    (tmp_path / "forecast.csv").write_text("quantity,kind,time,horizon,quantile,value\n")
    assert main([*COMMAND, "--posterior", "draws.csv", "--out", "."]) == 0
    table = pandas.read_csv("forecast.csv")
    assert table.groupby("quantity", sort=False).kind.first().to_dict() == {
        "'=1+1": "series",
        "X": "compartment",
        "arrival": "transition",
        "wait": "derived",
    }
    medians = table.query("quantity == 'X' and quantile == 0.5")
    assert medians.date.tolist() == ["2024-12-17", "2024-12-24", "2024-12-31", "2025-01-07"]
    assert medians.horizon.tolist() == [-1, 0, 1, 2] and medians.value.tolist() == [4, 10, 15, 20]
    assert (tmp_path / "forecast.png").read_bytes().startswith(b"\x89PNG")
    axes = Figure().subplots(2)
    plots.plot_trajectory(axes[0], sc.sample_trajectories(task, [[5.0]], 1, 5, seed=0).get_bands(), "X")
    plots.plot_predictive(axes[1], task.layout, task.observation, sc.predictive(task, seed=0))
    assert {each.get_xlabel() for each in axes} == {"time (weeks; time 1 is 2024-12-17)"}


class FixedDraws:
    def run(self, problem, simulator, observation, ess):
        return sc.Posterior(["rate"], [[4.0], [5.0]])


def test_run_directory_has_the_best_posteriors_trajectories(make_task, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sbicompare.reporting.page._SECTIONS", ())  # other tests draw those

    def run_study(task):
        sc.run(sc.Study([task], ["prior", FixedDraws()], metrics=["predictive"]), "run", workers=0, progress=False)
        return sc.load_run("run").comparisons[0]

    comparison = run_study(make_task())
    (prior, entry), bands = comparison.entries, comparison.best_entry.trajectories
    assert entry is comparison.best_entry and prior.trajectories is None
    assert bands.quantiles[:, :, bands.names.index("X")].tolist() == [[4, 10]] * 5
    assert entry.posterior.derived["wait"].tolist() == [0.25, 0.2]
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert 'alt="Latent trajectories"' in page and "FixedDraws, which ranks first" in page and "<th>wait</th>" in page
    # The simulator does not use `wait`, so the edit changes nothing else.
    entry = run_study(make_task("7 / rate")).best_entry
    assert entry.posterior.derived["wait"].tolist() == [1.75, 1.4] and entry.trajectories.quantiles[0, 0, -1] == 1.4
    assert main([*COMMAND, "--posterior", "run", "--draws", "10"]) == 0
    assert "Parameters from FixedDraws" in capsys.readouterr().out
    assert main([*COMMAND, "--posterior", "run", "--where", "date=2024-12-17"]) == 2
    model_path = Path(COMMAND[1])
    model_path.write_text(model_path.read_text().replace("[priors]", '[priors]\nextra = "Normal(0, 1)"'))
    assert main([*COMMAND, "--posterior", "run"]) == 2 and "has changed since" in capsys.readouterr().err
    manifest = json.loads((tmp_path / "run" / "run.json").read_text())
    (tmp_path / "run" / "pieces" / f"{manifest['problems'][0]['entries'][1]['trajectories']}.npz").unlink()
    assert sc.report("run").comparisons[0].best_entry.trajectories is None


@pytest.mark.parametrize(
    ("observed", "expected"),
    [
        ("2023-12-01 2024-01-01 2024-02-01", "2024-03-01 2024-04-01"),
        ("2023-11-30 2023-12-31 2024-01-31", "2024-02-29 2024-03-31"),
        ("2021-07-15 2022-07-15 2023-07-15", "2024-07-15 2025-07-15"),
        ("2023-01-04 2023-02-01 2023-03-01", "2023-03-29 2023-04-26"),
    ],
)
def test_future_dates_follow_the_calendar_of_the_data(observed, expected):
    dates = list(map(date.fromisoformat, observed.split()))
    times = extend_times([convert_date_to_time(day, dates[0], "week") for day in dates], 2, dates[0], "week")
    assert [str(convert_time_to_date(time, dates[0], "week")) for time in times] == expected.split()
