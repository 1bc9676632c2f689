"""Cells of a workbook that hold no value."""

import zipfile

import pandas as pd
import pytest
import xlsxwriter

import mdpkit as mk

HEADER = ["state", "action", "next_state", "probability", "reward"]
ROW = ["a", "stay", "a", 1, 1]


def workbook(path, *sheets, replaced=()):
    """A tuple is a formula with its stored value. `replaced` edits the XML, to make what Excel would have saved."""
    with xlsxwriter.Workbook(path) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            sheet.add_write_handler(tuple, lambda own, i, j, cell, *_: own.write_formula(i, j, cell[0], None, cell[1]))
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, xml in parts.items():
            archive.writestr(name, xml.replace(*replaced) if replaced else xml)
    return path


def payoffs(path):
    return mk.load(path, discount=0.5).payoffs.tolist()


@pytest.mark.parametrize("engine", ["xlsxwriter", "openpyxl"])
def test_a_formula_that_was_never_calculated(tmp_path, engine):
    frame = pd.DataFrame([ROW, ["a", "go", "a", 1, "=2+3"]], columns=HEADER)
    frame.to_excel(path := tmp_path / "m.xlsx", index=False, engine=engine)
    with pytest.raises(mk.ModelError, match="row 3: the reward in cell E3 is a formula that was never calculated"):
        payoffs(path)


def test_calculated_formulas_are_read(tmp_path):
    rows = [HEADER, [*ROW[:4], ("=2+3", 5)], ["a", "go", "a", 1, ("=2-2", 0)]]
    assert payoffs(workbook(tmp_path / "m.xlsx", rows, replaced=(b' fullCalcOnLoad="1"', b""))) == [5, 0]


@pytest.mark.parametrize("error", ["#REF!", "#SPILL!"])
def test_error_values_matter_only_in_the_table(tmp_path, error):
    bad, path, replaced = ("=Z1", "#REF!"), tmp_path / "m.xlsx", (b"#REF!", error.encode())
    with pytest.raises(mk.ModelError, match=f"row 3: the state in cell A3 is the error value {error}"):
        payoffs(workbook(path, [HEADER, ROW, [bad] * 5], replaced=replaced))
    assert [problems.count for problems in mk.check(path).problems] == [5]
    assert payoffs(workbook(path, [[bad]], [[*HEADER, "note"], [*ROW, bad]], replaced=replaced)) == [1]


def test_totals_and_units(tmp_path):
    path = tmp_path / "m.xlsx"
    assert payoffs(workbook(path, [HEADER, ROW, [], ["Total", None, None, "=SUM(D2)", "=SUM(E2)"]])) == [1]
    with pytest.raises(mk.ModelError, match=r"row 2: .*row of units"):
        payoffs(workbook(path, [HEADER, [None, None, None, "-", "EUR"], ROW]))
    assert mk.check(path).n_pairs == 1


def test_error_values_in_opendocument(tmp_path):
    def row(cells):
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    def text(cells):
        return row(
            f'<table:table-cell office:value-type="string"><text:p>{c}</text:p></table:table-cell>' for c in cells
        )

    error = (
        '<table:table-cell table:formula="of:=#REF!" office:value-type="string" office:string-value="" '
        'calcext:value-type="error"><text:p>#REF!</text:p></table:table-cell>'
    )
    table = f'<table:table table:name="Model">{text(HEADER)}{text(ROW)}{row([error] * 5)}</table:table>'
    with zipfile.ZipFile(path := tmp_path / "m.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:document-content>{table}</office:document-content>")
    with pytest.raises(mk.ModelError, match="row 3: the state is the error value #REF!"):
        payoffs(path)
