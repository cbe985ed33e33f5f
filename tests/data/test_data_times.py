from datetime import date

import numpy as np
import pytest

import sbicompare as sc
from sbicompare.data.covariates import read_covariates
from sbicompare.data.units import convert_date_to_time

WEEKLY = "date,cases\n2024-03-04,5\n2024-03-11,2\n2024-03-25,1\n"


@pytest.mark.parametrize(
    ("text", "values", "times"),
    [
        ("date,cases\n2024-03-11,\n2024-03-12,3\n2024-03-14,NA\n2024-03-15,1\n", [None, 3, None, None, 1], None),
        ("day,cases\n3,5\n4,2\n6,1\n", [None, None, 5, 2, None, 1], None),
        ("day,cases\n7,5\n14,2\n28,1\n", [5, 2, None, 1], [7, 14, 21, 28]),
        ("time,cases\n0.5,5\n2,2\n6,1\n", [5, 2, 1], [0.5, 2, 6]),
        ("time,cases\n31,5\n59,2\n90,1\n120,3\n", [5, 2, 1, 3], [31, 59, 90, 120]),
        ("time,cases\n23,5\n24,2\n25,1\n", [None] * 22 + [5, 2, 1], None),
        ("time,cases\n0.3,5\n0.4,2\n0.5,1\n", [None, None, 5, 2, 1], [0.1, 0.2, 0.3, 0.4, 0.5]),
        ("time,cases\n20,\n23,5\n25,2\n28,1\n", [None, 5, 2, 1], [20, 23, 25, 28]),
        ("time,cases\n0,\n23,5\n25,2\n28,1\n", [5, 2, 1], [23, 25, 28]),
        ("date,time,cases\n2024-03-04,1,5\n2024-03-11,2,2\n2024-03-18,3,1\n", [5, 2, 1], None),
    ],
)
def test_each_count_covers_its_own_interval(read, assert_data, text, values, times):
    assert_data(read(text), values, times)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,cases\n7,1\n14,2\n21,3\n35,4\n", "total since 21, or since 28 with the rows between missing"),
        ("time,cases\n23,1\n25,2\n28,3\n", "first count, at time 23, could be the total since time 0"),
        ("day,cases\n1,1\n2,2\n3,3\n10,4\n17,5\n", "7 from time 3.*1 day.* each, or totals since the previous row"),
        ("day,cases\n1,30\n8,150\n", "7 days apart"),
        (WEEKLY, "7 days apart"),
        ("date,time,cases\n2024-03-11,9,1\n2024-03-12,10,2\n2024-03-13,8,3\n", "time and date columns disagree"),
        ("date,time,cases\n2024-03-11,8,1\n2024-03-12,9,2\n2024-03-13,10,3\n", "time and date columns disagree"),
        ("month,day,cases\n1,30,1\n1,31,2\n2,1,3\n", "day column seems to start again in each month"),
        ("week,cases\n1,4\n2,5\n", "'week' seems to hold times.*time_column"),
        ("Tag,cases\n1,4\n2,5\n3,1\n5,2\n", "'Tag' seems to hold times"),
        ("period,town,cases\n1,A,4\n2,A,5\n3,A,1\n1,B,2\n2,B,0\n3,B,1\n", "'period' seems to hold times.*'town'"),
        ("town,period,cases\nA,1,4\nB,1,5\nA,2,1\nB,2,2\n", "'town' seems to label several series.*'period'"),
        ("day,town,cases\n1,A,4\n1,B,5\n", "lines 2 and 3 have the same day. They differ in 'town'"),
        ("onset,report,cases\n2024-03-11,2024-03-12,4\n", "'onset', 'report' all hold dates"),
        ("date,cases\n2024-03-11,4\n,5\n", "line 3 has no date"),
        ("day,cases\n1,4\n2,4\n20000000,1\n", "limit of 100,000 rows"),
    ],
)
def test_ambiguous_times_are_refused(read, text, message):
    with pytest.raises(sc.InputError, match=message):
        read(text)


def test_totals_option_reads_intervals_as_written(read, assert_data):
    assert_data(read("time,cases\n7,1\n14,2\n28,4\n", totals=True), [1, 2, 4], [7, 14, 28])
    assert_data(read("day,cases\n1,1\n2,2\n9,4\n16,5\n", totals=True), [1, 2, 4, 5], [1, 2, 9, 16])
    task = read(WEEKLY, totals=True)
    assert_data(task, [5, 2, 1], [7, 14, 28])
    assert task.time_description == "days; time 1 is 2024-02-27"


def test_measurements_keep_their_times(read, make_task, assert_data):
    task = make_task(counts_events=False, values=("real",))
    assert_data(read("time,cases\n23,1\n24,2\n26,4\n", task), [1, 2, 4], [23, 24, 26])
    annual = read("date,cases\n31/12/2019,1\n31/12/2020,2\n31/12/2021,3\n", task)
    assert np.array(annual.times)[annual.layout.observed].tolist() == [1, 367, 732]


def test_times_are_converted_to_the_models_unit(read, make_task, assert_data):
    weeks, days, years = (make_task(time_unit=unit) for unit in ("week", "day", "year"))
    assert_data(read(WEEKLY, weeks), [5, 2, None, 1])
    assert read(WEEKLY, weeks).time_description == "weeks; time 1 is 2024-03-04"
    assert_data(read("date,cases\n2024-03-04,5\n2024-03-05,2\n", weeks), [5, 2], [1 / 7, 2 / 7])
    assert_data(read("day,cases\n7,5\n14,2\n", weeks), [5, 2])
    assert_data(read("week,cases\n2,5\n3,2\n", days), [None, 5, 2], [7, 14, 21])
    assert_data(read("time,cases\nweeks,count\n1,5\n2,2\n", days), [5, 2], [7, 14])
    assert_data(read("year,cases\n1900,5\n1902,2\n1901,3\n", years), [5, 3, 2])
    annual = "date,cases\n2019-12-31,1\n2020-12-31,2\n2021-12-31,3\n"
    assert_data(read(annual, years), [1, 2, 3], [1, 1 + 366 / 365.25, 1 + 731 / 365.25])


def test_start_is_the_date_of_time_1(read, make_task, assert_data):
    assert_data(read(WEEKLY, make_task(time_unit="week", start_date=date(2024, 2, 26))), [None, 5, 2, None, 1])
    with pytest.raises(sc.InputError, match="2024-03-04, is before the model's start, 2024-03-05"):
        read("date,cases\n2024-03-04,1\n2024-03-05,1\n", make_task(start_date=date(2024, 3, 5)))
    with pytest.raises(sc.InputError, match="put time 1 on 2024-03-04, not on the model's start"):
        read("day,date,cases\n1,2024-03-04,1\n", make_task(start_date=date(2024, 3, 1)))
    assert convert_date_to_time(date(2024, 3, 15), date(2024, 3, 1), "week") == 3


def test_rows_are_aligned_with_a_function_tasks_times(read, make_function_task, assert_data):
    task = make_function_task(4, times=[1, 2, 4, 8])
    assert_data(read("time,y\n8,3\n1,5\n2,6\n", task), [5, 6, None, 3], [1, 2, 4, 8])
    with pytest.raises(sc.InputError, match="line 3 is at time 3"):
        read("day,y\n2,1\n3,1\n", task)
    for dtype in (np.float64, np.float32):
        times = np.linspace(0.1, 0.4, 4, dtype=dtype)
        task = read("time,y\n0.1,1\n0.2,2\n0.3,3\n0.4,4\n", make_function_task(4, times=times))
        assert_data(task, [1, 2, 3, 4], times.tolist())


def test_observation_without_times_needs_the_tasks_length(read, make_task, assert_data):
    task = make_task().observe([1, 2, 3], times=[7, 14, 21])
    assert_data(task.observe([4, 5, 6]), [4, 5, 6], [7, 14, 21])
    assert_data(read("cases\n4\n5\n6\n", task), [4, 5, 6], [7, 14, 21])
    with pytest.raises(sc.InputError, match=r"4 rows and no times.*7, 14, 21. Pass times"):
        task.observe([1, 2, 3, 4])
    assert_data(make_task().observe([1, 2, 3]).observe([1, 2, 3, 4]), [1, 2, 3, 4])


def test_array_of_counts_that_starts_late_is_refused(make_task, assert_data):
    with pytest.raises(sc.InputError, match="total from time 0 to 23"):
        make_task().observe([1, 2, 3], times=[23, 24, 25])
    assert_data(make_task().observe([1, 2, 3], times=[23, 24, 25], totals=True), [1, 2, 3], [23, 24, 25])


def test_covariates(tmp_path):
    path = tmp_path / "covariates.csv"
    path.write_text("rain;time;term\n0,5;4;1\n1,5;-2,5;0\n")
    times, values = read_covariates(path, ["term", "rain"])
    assert (times.tolist(), values.tolist()) == ([-2.5, 4], [[0, 1.5], [1, 0.5]])
    path.write_text("date,rain\n2024-02-16,1\n2024-03-08,2\n")
    assert read_covariates(path, ["rain"], time_unit="week", start_date=date(2024, 3, 1))[0].tolist() == [-1, 2]
    with pytest.raises(sc.InputError, match="needs a start"):
        read_covariates(path, ["rain"])
    path.write_text("day,rain\n1,1\n2,\n")
    with pytest.raises(sc.InputError, match="line 3 has no finite value for 'rain'"):
        read_covariates(path, ["rain"])
