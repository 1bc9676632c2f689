"""The cells of a table in any format, chosen by the file's suffix."""

from pathlib import Path

from mdpkit.errors import ModelError
from mdpkit.io.tables import columnar, text
from mdpkit.io.tables.cells import read_numbers, without_units
from mdpkit.io.tables.headers import NUMERIC, Cells
from mdpkit.model.faults import FIRST, Faults
from mdpkit.tables.columns import Wanted

TEXT = (".csv", ".tsv", ".txt")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
COLUMNAR = (".parquet", ".arrow", ".arrows", ".arr", ".feather", ".ipc", ".npy")
TABLES = TEXT + WORKBOOKS + COLUMNAR


def read_names(path: Path, wanted: Wanted, sheet: str | None = None) -> list[str]:
    if path.suffix.lower() in WORKBOOKS:
        from mdpkit.io.tables import workbooks  # spares the other formats the import of fastexcel

        return workbooks.read_names(path, wanted, sheet)
    return (columnar.read_names if path.suffix.lower() in COLUMNAR else text.read_names)(path, wanted)


def read_cells(path: Path, wanted: Wanted, sheet: str | None = None, faults: Faults = FIRST) -> Cells:
    """The wanted columns, with probabilities and payoffs as numbers."""
    try:
        if path.suffix.lower() in WORKBOOKS:
            from mdpkit.io.tables import workbooks

            return workbooks.read_cells(path, wanted, sheet, faults)
        if sheet is not None:
            raise ModelError(f"{path} is not a workbook, so sheet= does not apply. Leave it out.")
        is_columnar = path.suffix.lower() in COLUMNAR
        cells = columnar.read_cells(path, wanted) if is_columnar else text.read_cells(path, wanted, faults)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}. Check the path.") from None
    cells = without_units(cells, faults)
    numeric = {role: cells.columns[role] for role in NUMERIC if role in cells.columns}
    return cells._replace(columns=cells.columns | read_numbers(numeric, cells.separator, cells.locate, faults))
