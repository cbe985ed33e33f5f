import numpy as np
import pandas
import pytest
import torch

import sbicompare as sc
from sbicompare.data.outputs import order_simulator_output

FRAME = pandas.DataFrame({"town": "A", "day": [6, 5, 2, 1], "Cases": [9, 7, 4, 3]})
DATED = FRAME.assign(day=pandas.Timestamp("2024-02-29") + pandas.to_timedelta(FRAME["day"], unit="D"))


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.set_index(["town", "day"]),
        FRAME.set_index(["town", "day"])["Cases"],
        FRAME.set_index("day", drop=False),
        FRAME.astype({"Cases": "Int64", "town": "category"}),
        FRAME.to_dict("list"),
        FRAME.to_records(index=False),
        DATED.set_index("day").rename_axis(None),
        DATED.rename(columns={"day": "reported"}),
        pandas.DataFrame([9, 7, 4, 3], index=DATED["day"].to_numpy()),
    ],
)
def test_frames_are_read_by_name(make_task, assert_data, source):
    assert_data(make_task().observe(source), [3, 4, None, None, 7, 9])


def test_names_from_the_first_table_order_later_ones(make_function_task):
    task = make_function_task(2).observe(pandas.DataFrame({"u": [1.0], "v": [2.0]}))
    for source in (pandas.DataFrame({"v": [4.0], "u": [3.0]}), pandas.Series({"v": 4, "u": 3}), {"v": 4, "u": 3}):
        assert task.observe(source).observation.tolist() == [3, 4]


def test_groups_in_wide_and_long_form(make_task, read, assert_data):
    task = make_task(columns=("cases[child]", "cases[adult]", "deaths"))
    long = "day,age,cases,deaths\n2,Adult,4,1\n1,adult,2,0\n1,child,1,0\n3,child,5,2\n2,child,3,\n"
    wide = "day,deaths,cases[adult],cases[child]\n1,0,2,1\n2,1,4,3\n3,2,,5\n"
    for text in (long, wide):
        assert_data(read(text, task), [1, 2, 0, 3, 4, 1, 5, None, 2])
    for row, message in (
        ("3,all,9,2", "line 7 is for 'all'"),
        ("3,child,9,2", "lines 5 and 7 both give"),
        ("3,adult,9,1", "'deaths' has no groups"),
        ("3,adult,x,2", "line 7, column 'cases'"),
    ):
        with pytest.raises(sc.InputError, match=message):
            read(long + row, task)


def test_values_keep_their_precision(make_function_task):
    values = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-25, 25)
    assert make_function_task(50).observe(pandas.Series(values)).observation.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pandas.DataFrame({"deaths": [1, 2]}), "no column 'cases'"),
        (pandas.Series([1, None, 2, 3]).dropna(), "'the row labels' seems to hold times"),
        (pandas.Series([1, 2, 3])[::-1], "'the row labels' seems to hold times"),
        ({"day": [1, 2], "cases": [1]}, "equal length"),
        (pandas.Series([0.5 + 0.8j]), "is not a number"),
        (np.array([0.5 + 0.8j]), "complex"),
        (torch.tensor([0.5 + 0.8j]), "complex"),
    ],
)
def test_invalid_source_is_refused(make_task, source, message):
    with pytest.raises(sc.InputError, match=message):
        make_task().observe(source)


def test_simulator_output_is_ordered_by_name():
    columns, output = ["cases", "deaths"], {"Deaths": [1, 2], "day": [1, 2], "cases": [3, 4]}
    for source in (output, pandas.DataFrame(output), {name: torch.tensor(each) for name, each in output.items()}):
        assert order_simulator_output(source, columns).tolist() == [[3, 1], [4, 2]]
    assert order_simulator_output(pandas.Series({"deaths": 1, "cases": 3}), columns).tolist() == [3, 1]
    assert order_simulator_output(output, ["cases"]).tolist() == [3, 4]
    array = np.zeros((2, 2))
    assert order_simulator_output(array, columns) is array
    with pytest.raises(sc.InputError, match="no column 'beds'"):
        order_simulator_output(output, ["beds"])
