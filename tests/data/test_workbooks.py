import tracemalloc
from datetime import date
from zipfile import ZipFile

import openpyxl
import pytest

import sbicompare as sc


@pytest.fixture
def sheet():
    """The data in A3:C7, on a second sheet."""
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("data")
    for row in (["Outbreak"], [], ["Date", "Cases", "Ward"]):
        sheet.append(row)
    for day, count in ((1, 4), (2, None), (3, 5), (5, 7)):
        sheet.append([date(2024, 3, day), count, "A"])
    return sheet


@pytest.fixture
def read_sheet(sheet, tmp_path, make_task):
    def observe_workbook(**options):
        sheet.parent.save(tmp_path / "data.xlsx")
        return make_task().observe(tmp_path / "data.xlsx", **options)

    return observe_workbook


def test_merged_labels_and_errors_in_unused_cells_are_accepted(sheet, read_sheet, assert_data):
    sheet.merge_cells("A1:C1")
    sheet.merge_cells("C4:C7")
    sheet["D3"], sheet["D4"], sheet["D5"] = "Ratio", "#DIV/0!", "=B5/2"
    assert_data(read_sheet(where={"ward": "A"}), [4, None, 5, None, 7])


@pytest.mark.parametrize(
    ("value", "message"),
    [("#REF!", "'#REF!' is not a number"), ("#DIV/0!", "is not a number"), ("=B4+1", "formula with no cached value")],
)
def test_cell_without_a_value_is_refused(sheet, read_sheet, value, message):
    sheet["B6"] = value
    with pytest.raises(sc.InputError, match=f"cell B6.*{message}"):
        read_sheet()


def test_row_of_uncached_formulas_is_not_dropped(sheet, read_sheet):
    sheet.append(["=A7+1", "=B7+1"])
    with pytest.raises(sc.InputError, match=r"cell B8.*formula with no cached value"):
        read_sheet()


def test_merged_count_is_refused(sheet, read_sheet):
    sheet.merge_cells("B4:B6")
    with pytest.raises(sc.InputError, match=r"cell B4.*is merged"):
        read_sheet()


def test_hidden_copy_is_ignored(sheet, read_sheet, assert_data):
    copy = sheet.parent.copy_worksheet(sheet)
    copy["B4"] = 99
    with pytest.raises(sc.InputError, match="more than one of its sheets"):
        read_sheet()
    copy.sheet_state = "hidden"
    assert_data(read_sheet(), [4, None, 5, None, 7])


def test_memory_follows_the_cells_in_use(sheet, read_sheet, assert_data):
    sheet["ZZ100000"] = " "
    tracemalloc.start()
    try:
        assert_data(read_sheet(), [4, None, 5, None, 7])
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["data.xlsx", "data.xls", "data.ods"])
def test_damaged_workbook_is_refused(tmp_path, make_task, name):
    (tmp_path / name).write_text("day,cases\n1,2\n")
    with pytest.raises(sc.InputError, match="not a readable workbook"):
        make_task().observe(tmp_path / name)


def write_ods(path, cell_attributes):
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    cells = ['office:value-type="string" office:string-value="cases"', *cell_attributes]
    rows = "".join(f"<table:table-row><table:table-cell {cell}></table:table-cell></table:table-row>" for cell in cells)
    body = f'<office:body><office:spreadsheet><table:table table:name="a">{rows}</table:table></office:spreadsheet>'
    with ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml", f"<office:document-content {namespaces}>{body}</office:body></office:document-content>"
        )
    return path


def test_ods_values_are_read_and_merged_or_uncached_cells_refused(tmp_path):
    task, number = sc.get_task("seit4l"), 'office:value-type="float" office:value="4"'
    assert task.observe(write_ods(tmp_path / "a.ods", [number] * 2)).observation.tolist() == [4, 4]
    for cell, message in ((f'{number} table:number-rows-spanned="2"', "merged"), ('table:formula="of:=1"', "cached")):
        with pytest.raises(sc.InputError, match=message):
            task.observe(write_ods(tmp_path / "a.ods", [cell, number]))
