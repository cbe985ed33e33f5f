import re
from datetime import date
from pathlib import Path

import pytest

import sbicompare as sc
from sbicompare.cli import main
from sbicompare.study.spec import read_study

STACKED = """week,date,country,Reported
1,2014-01-05,North,2.2
2,2014-01-12,North,3.9
3,2014-01-19,North,8
2,2014-01-12,South,1
3,2014-01-19,South,5.1
4,2014-01-26,South,6.7
"""
OPTIONS = {"time_column": "week", "columns": {"cases": "Reported"}, "round": True}
TASK_FILE = """
import torch
import sbicompare as sc
prior = {"a": torch.distributions.Normal(0.0, 1.0)}
simulate = lambda a: torch.poisson(a.exp().expand(-1, 2))
task = sc.Task("t", prior, simulate, structure="series", values="counts", columns=["cases"])
"""


def call_in_process(task, function):
    return function()


@pytest.mark.parametrize(
    "condition",
    [
        {"week": {"min": 1, "max": 2}},
        {"week": {"max": 2}},
        {"week": "1..2"},
        {"week": slice(1, 2)},
        {"week": range(1, 3)},
        {"week": [1, 2]},
        {"week": ["1", "2.0"]},
        {"week": ["..1", 2]},
        {"date": {"max": date(2014, 1, 12)}},
        {"date": "2014-01-01..2014-01-15"},
        {"date": [date(2014, 1, 5), "2014-01-12"]},
    ],
)
def test_where_takes_ranges_and_lists(read, assert_data, condition):
    assert_data(read(STACKED, where={"Country": "north", **condition}, **OPTIONS), [2, 4])


def test_model_supplies_defaults_for_tables_only(read, make_task, assert_data):
    task = make_task(data_options=OPTIONS | {"where": {"country": "North"}, "cumulative": True})
    assert_data(read(STACKED, task), [2, 2, 4])
    assert_data(read(STACKED, task, where={"country": "South"}, cumulative=False), [None, 1, 5, 7])
    assert_data(task.observe([2, 4, 8]), [2, 4, 8])


def test_cumulative(read, make_task, assert_data):
    text = "date,cases\n2024-03-13,9\n2024-03-11,2\n2024-03-12,5\n2024-03-14,\n2024-03-15,12\n2024-03-16,15\n"
    assert_data(read(text, cumulative=True), [2, 3, 4, None, None, 3])
    assert_data(read(text, cumulative=True, where={"date": "2024-03-12..2024-03-13"}), [None, 4])
    assert_data(read("day,cases\n0,0\n1,2\n2,5\n5,9\n", cumulative=True), [2, 3, 4], [1, 2, 5])
    assert_data(read("day,cases\n3,50\n4,52\n5,57\n", cumulative=True), [None, None, None, 2, 5])
    assert_data(make_task().observe([2.2, 5, 9], cumulative=True, round=True), [2, 3, 4])
    two_columns = make_task(columns=("cases", "beds"))
    assert_data(read("day,cases,beds\n1,2,7\n2,5,6\n", two_columns, cumulative=["cases"]), [2, 7, 3, 6])


def test_empty_time_column_declares_consecutive_rows(read, assert_data):
    assert_data(read("month,cases\n3,4\n3,5\n4,1\n", time_column=""), [4, 5, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "lines 3 and 5 have the same week. They differ in 'country'"),
        ({"where": {"country": "Nort"}}, "no row has country = 'Nort'. That column has 'North', 'South'"),
        ({"where": {"country": ["North", "Sud"]}}, "no row has country = 'Sud'"),
        ({"where": {"region": "North"}}, "no column 'region'"),
        ({"where": {"week": {"from": 1}}}, "keys min and max"),
        ({"where": "North"}, "where must be a mapping"),
        ({"time_column": "biweek"}, "no column 'biweek'"),
        ({"columns": {"case": "Reported"}}, "Did you mean 'cases'"),
        ({"round": False}, "2.2 is not a count"),
        ({"cumulative": "yes"}, "cumulative must be true, false or a list"),
        ({"encoding": "utf-9"}, "encoding must be"),
    ],
)
def test_invalid_options_are_refused(read, options, message):
    with pytest.raises(sc.InputError, match=message):
        read(STACKED, **OPTIONS | options)


def test_decreasing_total_and_options_for_arrays_are_refused(read, make_task):
    with pytest.raises(sc.InputError, match="cases decreases from 5 to 4 at line 4"):
        read("day,cases\n1,2\n2,5\n3,4\n", cumulative=True)
    with pytest.raises(sc.InputError, match="where applies to a file or a DataFrame"):
        make_task().observe([1, 2], where={"a": 1})


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task.py").write_text(TASK_FILE)
    Path("data.csv").write_text(STACKED)


def test_example_in_the_manual(project):
    page = (Path(__file__).parents[2] / "docs" / "data-files.md").read_text(encoding="utf-8")
    table, code = re.findall(r"^```\w.*?\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    Path("districts.csv").write_text(table)
    namespace = {}
    exec(code, namespace)
    assert namespace["task"].observation.tolist() == [2, 5, 8]


def test_options_on_the_command_line(project, capsys):
    options = "--time-column week --where country=South --where week=2..3 --column cases=Reported --round --cumulative"
    assert main(["check", "task.py", "--data", "data.csv", *options.split()]) == 0
    assert "1 4\n" in capsys.readouterr().out
    assert main(["check", "task.py", "--round"]) == 2
    assert "no data file for round" in capsys.readouterr().err


@pytest.mark.parametrize(("data", "observations"), [('data = "data.csv"', ""), ("", 'observations = ["data.csv"]')])
def test_options_in_a_study(project, assert_data, data, observations):
    Path("study.toml").write_text(f"""
        {observations}
        [[tasks]]
        task = "task.py"
        {data}
        time_column = "week"
        where = {{ country = "South", week = {{ min = 3, max = 4 }} }}
        columns = {{ cases = "Reported" }}
        round = true
    """)
    ((task,),) = read_study("study.toml").load_observed_tasks(call_in_process)
    assert_data(task, [5, 7], [3, 4])
    assert task.observation_path == Path("data.csv").resolve()


def test_options_apply_to_the_tasks_own_file(read, assert_data):
    task = read(STACKED, where={"country": "North"}, **OPTIONS)
    assert_data(task.with_data_options({"cumulative": True}, reread=True), [2, 2, 4])


def test_infer_replaces_only_its_own_draws(project, capsys):
    Path("two.csv").write_text("cases\n1\n2\n")
    Path("truth.csv").write_text("a\n0.5\n")
    command = ["infer", "task.py", "prior", "--data", "two.csv", "--draws", "20", "--out"]
    for name, flags in (("data.csv", []), ("truth.csv", []), ("two.csv", ["--overwrite"])):
        content = Path(name).read_text()
        assert main([*command, name, *flags]) == 2
        assert Path(name).read_text() == content
    assert "pass --overwrite" in capsys.readouterr().err
    assert main([*command, "truth.csv", "--overwrite"]) == 0
    first_draws = Path("truth.csv").read_text()
    assert main([*command, "truth.csv", "--seed", "1"]) == 0
    assert Path("truth.csv").read_text() != first_draws


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import sys\nsys.exit(0)\n", r"line 2: it called sys.exit\(0\)"),
        ("import sys\ndef task():\n    sys.exit(0)\n", "called to make a Task, raised SystemExit: 0"),
    ],
)
def test_task_file_that_exits_is_an_input_error(tmp_path, source, message):
    (tmp_path / "exits.py").write_text(source)
    with pytest.raises(sc.InputError, match=message):
        sc.get_task(tmp_path / "exits.py")


def test_simulated_observations_are_not_named_as_sbibms():
    (tasks,) = sc.Study("two_moons", observations=[1, 2]).load_observed_tasks(call_in_process)
    assert [task.observation_name for task in tasks] == ["simulated 1, not sbibm's", "simulated 2, not sbibm's"]
    assert tasks[1].observation.tolist() == sc.get_task("two_moons", 2).observation.tolist()
