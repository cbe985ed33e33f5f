import numpy as np
import pytest

import sbicompare as sc

CLEAN = "date,cases\n2024-03-11,4\n2024-03-12,0\n2024-03-13,1200\n2024-03-14,7\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace("\n", "\n\n") + ",\n",
        CLEAN.replace("date", "Berichtsdatum"),
        CLEAN.replace("date", "onset_date"),
        CLEAN + "Source: Ministry of Health, 2024\n\nCounts are provisional\n",
        CLEAN.replace("cases\n", "cases\n,-\n"),
        "Cases\nIsland A, 2024\n\n" + CLEAN + "Total,1211\n",
        CLEAN.replace("1200", '"1,200"'),
        '# exported 2024-03-15, "final\n' + CLEAN.replace("2024-03-13", "# checked twice, 1\n2024-03-13"),
        "# comment\n" * 300 + CLEAN,
        CLEAN.replace("2024-03-13", "date,cases\n2024-03-13"),
        CLEAN.replace("cases\n", "cases\nyyyy-mm-dd,persons\n"),
        "day,cases\n(d),(n)\n1,4\n2,0\n3,1200\n4,7\n",
        "# day cases\n1.0e+00 4.0e+00\n2.0e+00 0.0e+00\n3.0e+00 1.2e+03\n4.0e+00 7.0e+00\n",
        "# day,cases\n1 4\n2 0\n3 1200\n4 7\n",
        '"day" "cases"\n"1" 1 4\n"2" 2 0\n"3" 3 1200\n"4" 4 7\n',
        "cases\tdeaths\n1\t4\t0\n2\t0\t0\n3\t1200\t1\n4\t7\t0\n",
        '"","cases"\n"1",4\n"2",0\n"3",1200\n"4",7\n',
        "#,day,cases\n1,1,4\n2,2,0\n3,3,1200\n4,4,7\n",
        "id,day,cases\n#1,1,4\n#2,2,0\nx,3,1200\n#4,4,7\n",
        " Date ; CASES ;note\n14.03.2024;7,0;late\n11.03.2024;4,0;\n13.03.2024;1.200,0;a, b\n12.03.2024;0,0;\n",
        'day,cases,note\n1,4,"two\nlines, here"\n2,0,\n3,1200,5" of rain\n4,7,\n',
        "cases,date\n4,3/11/24\n0,3/12/24\n1200,3/13/24\n7,3/14/24\n",
        "date,cases\n11/03/24,4\n12/03/24,0\n13/03/24,1200\n14/03/24,7\n",
        'date,cases\n11 Mar 2024,4\n"March 12, 2024",0\n2024/03/13,1200\n2024-03-14 00:00:00,7\n',
        "day,date,cases\nMon,2024-03-11,4\nTue,2024-03-12,0\nWed,2024-03-13,1200\nThu,2024-03-14,7\n",
        "date,time,cases\n2024-03-11,09:00,4\n2024-03-12,10:00,0\n2024-03-13,08:00,1200\n2024-03-14,08:30,7\n",
        "date,cases\n10. 3. 2024,4\n11. 3. 2024,0\nTue 12/03/2024,1200\n13. 3. 2024,7\n",
        "date,cases\n24-03-11,4\n24-03-12,0\n24-03-13,1200\n24-03-14,7\n",
        "year,month,day,cases\n2024,1,30,4\n2024,1,31,0\n2024,2,1,1200\n2024,2,2,7\n",
        "note,cases\n,4\n,0\n,1200\n,7\nGrand Total,1211\n",
        "sex,cases\nTotal,4\nTotal,0\nTotal,1200\nTotal,7\n",
        "sex,day,cases\nTotal,1,4\nTotal,2,0\nTotal,3,1200\nTotal,4,7\n",
        "Day,cases\n2,0\n1,4.0\n3,1.2e3\n4,7\n",
        "cases\n4\n0\n1200\n7\n\n",
        "cases\r\r\n4\r\r\n0\r\r\n1200\r\r\n7\r\r\n",
    ],
)
def test_formatting_does_not_change_the_observation(read, assert_data, text):
    assert_data(read(text), [4, 0, 1200, 7])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("heading", ["décès", "niños", "Fälle", "µg"])
def test_encoding_is_detected(read, make_task, assert_data, heading, encoding):
    assert_data(read(f"day,{heading}\n1,4\n2,0\n".encode(encoding), make_task(columns=(heading,))), [4, 0])


def test_short_utf8_file_is_not_read_as_cp1252(read, make_task, assert_data):
    assert_data(read("cases\n\u22120.5\n2\n", make_task(values=("real",))), [-0.5, 2])


def test_labelled_row_of_missing_values_is_not_a_row_of_units(read, assert_data):
    assert_data(read("sex,cases\nM,NA\nM,3\n"), [None, 3])


def test_encoding_option(read, make_task, assert_data):
    content, task = "day,感染者\n1,4\n2,0\n".encode("shift_jis"), make_task(columns=("感染者",))
    assert_data(read(content, task, encoding="shift_jis"), [4, 0])
    with pytest.raises(sc.InputError, match="not in the encoding 'utf-8'"):
        read(content, task, encoding="utf-8")


def test_columns_are_matched_by_name(read, make_task, assert_data):
    task = make_task(columns=("gone", "level"), values=("counts", "real"))
    assert_data(read("level;day;gone\n4,125;1;1\n-0,5;2;\n", task), [1, 4.125, None, -0.5])


def test_booleans_are_zeros_and_ones(read, assert_data):
    assert_data(read("day,cases\n1,True\n2,FALSE\n3,\n"), [1, 0, None])


def test_quoted_empty_cells_are_missing_values(read, assert_data):
    assert_data(read('cases\n""\n4\n""\n2\n""\n'), [None, 4, None, 2, None])


@pytest.mark.parametrize(
    "text",
    [
        "x1,x2,x3\n1.5,2,3\n",
        "y\n1,5\n2\n3\n",
        "1.5\n2\n3\n",
        "1.5 2 3\n",
        "# made by savetxt\n1.5\n2\n3\n",
        "day,y\n3,3\n1,1.5\n2,2\n",
        "time,y\ns,mV\n3,3\n1,1.5\n2,2\n",
    ],
)
def test_task_without_column_names_reads_a_row_or_a_column(read, make_function_task, text):
    assert read(text, make_function_task(3)).observation.tolist() == [1.5, 2, 3]


def test_wide_and_long_files(read, make_function_task):
    values = np.arange(4000.0)
    text = ",".join(f"x{index}" for index in range(4000)) + "\n" + ",".join(map(str, values))
    assert read(text, make_function_task(4000)).observation.tolist() == values.tolist()
    assert read("cases\r\r\n" + "3\r\r\n" * 40_000).observation.tolist() == [3] * 40_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,cases\n01/02/2024,1\n02/02/2024,2\n", "line 2.*day/month or month/day"),
        ("date,cases\n31/12/19,1\n31/12/20,2\n31/12/21,3\n", "line 2.*2019-12-31 or 2031-12-19"),
        ("date,cases\n30-06-19,1\n30-06-20,2\n30-06-21,3\n", "line 2.*ambiguous"),
        ("date;cases\n2024-03-11;1.200\n", "line 2.*decimal mark or a thousands separator"),
        ("day\tcases\n1\t900\n2\t1.000\n", "decimal mark or a thousands separator"),
        ("cases,deaths\n-,-\n4,0\n", "line 2 has only dashes"),
        ("cases\n4\n\n7\n", "line 3 is empty"),
        ("cases\n4\n#REF!\n7\n", "line 3, column 'cases': '#REF!' is not a number"),
        ("cases\npending\n4\n7\n", "line 2, column 'cases': 'pending' is not a number"),
        ("date,cases\n2024-03-11,<5\n", "line 2, column 'cases': '<5' is not a number"),
        ("date,cases\n2024-03-11,1,200\n", "line 2 has more cells"),
        ("day,cases\n1,4,5\n2,3,5\n", "line 2 has more cells"),
        ("day cases deaths\n1 4 0\n2 1\n", "line 3 has fewer cells"),
        ('day,cases,note\n1,4,\n2,5,"late\n3,6,\n4,7,\n5,8,\n', "line 3 has an unclosed quote"),
        ('day,cases,note\n1,4,\n2,5,"late\n3,6,\n4,7,rain 2"\n5,8,\n', "line 3 has an unclosed quote"),
        ("note,cases\n,4\n,5\nTotal,20\n", "line 4 is labelled 'Total', but is not the sum"),
        ("date,count\n2024-03-11,4\n", "no header row has the column.* 'cases'. Its columns are 'date', 'count'"),
        ("day,CASES,Cases \n1,4,5\n", "more than one column"),
        ("day,cases\n1,4\n2,-1\n", "row 2 .*not a count"),
        ("day,cases\n1,4\n2,1.5\n", "line 3, column 'cases': 1.5 is not a count.*round=True"),
        (CLEAN.encode("utf-16-le"), "Give encoding"),
        ("", "no header row"),
    ],
)
def test_ambiguous_or_invalid_file_is_refused_with_the_cause(read, text, message):
    with pytest.raises(sc.InputError, match=message):
        read(text)
