"""Cells of a workbook that hold no usable value: error values, and formulas that were never calculated.

fastexcel reads the first as blank, or gives up on a newer one such as #SPILL!, and it reads the second as 0 or blank.
So each is replaced by a marked text before the workbook is read. Only those in the table's own columns are refused.
"""

import functools
import io
import re
import zipfile
from collections.abc import Callable

import polars as pl

from mdpkit.model.faults import Faults
from mdpkit.tables.table import rows_where

_MARK = "\ue000"  # a private-use character, followed by the cell's name, a space and what is wrong
_UNCALCULATED = b"a formula that was never calculated"

_TAG = rb"<(?:\w+:)?"  # an element may have a namespace's prefix
_SUSPECT = re.compile(rb"""t=["']e["']|[<:]f[ >/]""")
_EXCEL_CELL = re.compile(rb"<(?P<prefix>(?:\w+:)?)c(?P<attributes>\s[^>]*)?(?<!/)>(?P<body>.*?)</(?P=prefix)c>", re.S)
_EXCEL_FORMULA = re.compile(_TAG + rb"f[\s>/]")
_EXCEL_VALUE = re.compile(_TAG + rb"v(?:\s[^>]*)?>([^<]*)<")
_OPEN_CELL = re.compile(rb"<table:table-cell(?P<attributes>\s[^>]*?)(?:/>|>(?P<body>.*?)</table:table-cell>)", re.S)


def with_marks(workbook: bytes) -> bytes:
    if not workbook.startswith(b"PK"):  # an .xls file is no zip file
        return workbook
    with zipfile.ZipFile(io.BytesIO(workbook)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    # Programs that cannot calculate store a 0 with each formula, and ask the spreadsheet to calculate on opening.
    stale = _attribute(parts.get("xl/workbook.xml", b""), b"fullCalcOnLoad") in (b"1", b"true")
    marked = {}
    for name, xml in parts.items():
        if name.startswith("xl/worksheets/") and name.endswith(".xml") and _SUSPECT.search(xml):
            marked[name] = _EXCEL_CELL.sub(functools.partial(_excel_cell, stale=stale), xml)
        elif name == "content.xml" and b"table:formula" in xml:
            marked[name] = _OPEN_CELL.sub(_open_cell, xml)
    if marked.items() <= parts.items():
        return workbook
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as archive:
        for name, xml in (parts | marked).items():
            archive.writestr(name, xml)
    return copy.getvalue()


def _excel_cell(cell: re.Match[bytes], stale: bool) -> bytes:
    attributes, body = cell["attributes"] or b"", cell["body"]
    kind = _attribute(attributes, b"t")
    if kind != b"e" and not _EXCEL_FORMULA.search(body):
        return cell[0]
    stored = _EXCEL_VALUE.search(body)
    value = stored[1] if stored else b""
    if kind == b"e":
        fault = b"the error value " + value
    elif (stale and value in (b"", b"0")) or (not value and kind not in (b"str", b"inlineStr")):
        fault = _UNCALCULATED
    else:
        return cell[0]
    name = _attribute(attributes, b"r")
    position = b' r="%b"' % name if name else b""
    prefix = cell["prefix"]
    text = _MARK.encode() + name + b" " + fault
    return b'<%bc%b t="str"><%bv>%b</%bv></%bc>' % (prefix, position, prefix, text, prefix, prefix)


def _open_cell(cell: re.Match[bytes]) -> bytes:
    """The same for OpenDocument, whose cells carry no names."""
    attributes = cell["attributes"]
    shown = re.sub(rb"<[^>]*>", b"", cell["body"] or b"").strip()
    if b"table:formula" not in attributes:
        return cell[0]
    if _attribute(attributes, b"calcext:value-type") == b"error" or re.fullmatch(rb"#[A-Z/0]+[!?]?|Err:\d+", shown):
        fault = b"the error value " + shown
    elif not _attribute(attributes, b"office:value-type") and cell["body"] is None:
        fault = _UNCALCULATED
    else:
        return cell[0]
    repeats = _attribute(attributes, b"table:number-columns-repeated") or b"1"
    opening = b'<table:table-cell table:number-columns-repeated="%b" office:value-type="string">' % repeats
    return opening + b"<text:p>%b %b</text:p></table:table-cell>" % (_MARK.encode(), fault)


def _attribute(xml: bytes, name: bytes) -> bytes:
    found = re.search(rb"""\s%b=["']([^"']*)""" % name, xml)
    return found[1] if found else b""


def without_marks(cells: pl.Series, role: str, locate: Callable[[int], str], faults: Faults) -> pl.Series:
    """A column of the table, with its marked cells reported and made blank."""

    def word(row: int) -> str:
        name, _, fault = cells[row].removeprefix(_MARK).partition(" ")
        where = f" in cell {name}" if name else ""
        is_formula = fault == _UNCALCULATED.decode()
        remedy = "Recalculate the workbook in a spreadsheet and save it, or type the value" if is_formula else "Fix it"
        return f"{locate(row)}: the {role}{where} is {fault}. {remedy}."

    faults.add("cells without values", rows_where(cells.str.starts_with(_MARK)), word, (locate, role))
    return blanked(cells)


def blanked(cells: pl.Series) -> pl.Series:
    return cells.set(cells.str.starts_with(_MARK).fill_null(False), None)
