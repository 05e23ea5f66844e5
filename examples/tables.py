"""Reads labelled texts from a table, as spreadsheets, pandas and R save one."""

import contextlib
import csv
import io
from pathlib import Path
from typing import Any

import pandas as pd

from files import read_text, reading

DELIMITERS = ",;\t| "
MISSING_LABELS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"]


def read_table(path: Path) -> pd.DataFrame:
    """Returns the rows below the header as strings, indexed by line number."""
    lines = io.StringIO(read_text(path)).readlines()
    with reading(path):
        start, delimiter, columns = find_header(lines)
        start += 1 + "".join(columns).count("\n")
        cells = parse_body(lines[start:], delimiter, len(columns))
        line_counts = 1 + cells.map(lambda cell: cell.count("\n")).sum(axis=1)
        cells.index = start + 1 + line_counts.cumsum() - line_counts
        cells = cells.map(str.strip).astype(str)
        while not columns[-1]:  # an earlier column with no name is an index
            columns.pop()
        reject_rows(
            (cells.iloc[:, len(columns) :] != "").any(axis=1),
            f"more cells than column names; quote text with {delimiter!r}",
        )
        table = cells.iloc[:, : len(columns)].set_axis(columns, axis=1)
        table = table[(table.loc[:, table.columns != ""] != "").any(axis=1)]
        reject_rows(table["text"] == "", "no text")
        reject_rows(table["label"].isin(MISSING_LABELS), "no label; add one, or remove the row")
        reject_joined_rows(table, delimiter)
    return table.assign(label=normalize_numbers(table["label"]))


def parse_cells(text: str, delimiter: str, **options: Any) -> pd.DataFrame:
    options |= {"header": None, "dtype": str, "na_filter": False, "skip_blank_lines": False}
    return pd.read_csv(io.StringIO(text), sep=delimiter, skipinitialspace=True, **options)


def find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Returns the index of the first line that names both columns, its delimiter and its names."""
    for start in range(min(len(lines), 20)):
        for delimiter in DELIMITERS:
            with contextlib.suppress(pd.errors.ParserError, pd.errors.EmptyDataError):
                header = parse_cells("".join(lines[start : start + 20]), delimiter, nrows=1)
                columns = [name.strip(" \t").lower() for name in header.iloc[0]]
                is_prose = delimiter == " " and len(columns) > 2 and '"' not in lines[start]
                if columns.count("text") == columns.count("label") == 1 and not is_prose:
                    return start, delimiter, columns
    raise ValueError("no header line with one column named text and one named label")


def parse_body(lines: list[str], delimiter: str, column_count: int) -> pd.DataFrame:
    """Returns every line's cells, padded with empty strings."""
    text, widths = "".join(lines), {line.count(delimiter) + 1 for line in lines if line.strip()}
    options = {"names": range(max([*widths, 2 * column_count]) + 1), "index_col": False}
    # R's write.table numbers its rows in a column with no name, and escapes quotation marks.
    if text.startswith((f'"1"{delimiter}', f"1{delimiter}")):
        first_row = parse_cells(text, delimiter, nrows=1, escapechar="\\").iloc[0]
        if len(first_row) == column_count + 1 and first_row.iloc[-1]:
            return parse_cells(text, delimiter, escapechar="\\", **options).iloc[:, 1:]
    if delimiter == " ":
        return parse_cells(text, delimiter, escapechar="\\", **options)
    # Tab-separated text is often written with no quoting, and then may hold any quotation mark.
    if delimiter == "\t" and widths == {column_count}:
        cells = parse_cells(text, delimiter, quoting=csv.QUOTE_NONE, **options)
        return cells.replace(r'^"((?:[^"]|"")*)"$', r"\1", regex=True).replace(
            '""', '"', regex=True
        )
    return parse_cells(text, delimiter, **options)


def reject_rows(is_invalid: pd.Series, cause: str) -> None:
    if is_invalid.any():
        raise ValueError(f"line {is_invalid.idxmax()}: {cause}")


def reject_joined_rows(table: pd.DataFrame, delimiter: str) -> None:
    """A stray quotation mark makes one text of several rows, each with its label."""
    labels = set(table["label"])

    def is_joined(text: str) -> bool:
        rows = [line.split(delimiter) for line in text.split("\n")[:-1] if line.strip()]
        return bool(rows) and all(
            len(row) > 1 and labels & set(map(str.strip, row)) for row in rows
        )

    reject_rows(
        table["text"].map(is_joined), "a quotation mark joins the rows below; quote that text"
    )


def normalize_numbers(labels: pd.Series) -> pd.Series:
    """Gives equal numbers, such as 1 and 1.0, the spelling of the first."""
    numbers = pd.to_numeric(labels, errors="coerce")
    return labels.groupby(numbers).transform("first").fillna(labels)
