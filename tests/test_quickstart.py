"""The quickstart script on common variants of CSV and Parquet files."""

import gzip
import runpy
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from tables import make_click_table

QUICKSTART = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "quickstart.py"))
X, y = make_click_table(400)
X = X.assign(is_new=X["position"] > 2)
TABLE = X.assign(click=y)
CSV = TABLE.to_csv(index=False)
DECIMAL_COMMA_CSV = TABLE.to_csv(index=False, sep=";", decimal=",")


def write_and_read(tmp_path, content, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return QUICKSTART["read_dataset"](str(path), "click")


FILE_VARIANTS = {
    "parquet": (TABLE.to_parquet(), "table.parquet"),
    "gzip": (gzip.compress(CSV.encode()), "table.csv.gz"),
    "BOM and CRLF": ("\ufeff" + CSV.replace("\n", "\r\n"),),
    "semicolons": (CSV.replace(",", ";"),),
    "tabs": (CSV.replace(",", "\t"),),
    "spaces": (CSV.replace(",", ", "),),
    "empty rows and columns": (CSV.replace("\n", ",,\n") + "," * 13 + "\n\n",),
    "rows of separators": (f"{',' * 11}\n{CSV}".replace("\n", f"\n{' ,' * 11}\n"),),
    "blank lines": ("\n" + CSV.replace("\n", "\n\n \n"),),
    "padding": (CSV.replace(",", "  , "),),
    "decimal commas": (DECIMAL_COMMA_CSV,),
    "sep=;": ("\ufeffsep=;\r\n" + DECIMAL_COMMA_CSV,),
    "sep=,": ("sep=,\n" + CSV,),
    "TRUE and FALSE": (CSV.replace("True", "TRUE").replace("False", "FALSE"),),
    "#N/A": (TABLE.to_csv(index=False, na_rep="#N/A "),),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_give_same_table(tmp_path, variant):
    features, labels = write_and_read(tmp_path, *FILE_VARIANTS[variant])
    pd.testing.assert_frame_equal(features, X)
    assert (labels.dtype, labels.tolist()) == (y.dtype, y.tolist())


INVALID_FILES = {
    "not UTF-8": CSV.encode("utf-16"),
    "encoding": CSV.replace("phone", "móvil").encode("cp1252"),
    "header first|first line": "Clicks in May\n" + CSV,
    "is empty in the row": CSV + "Total,,,,,,,123,,,,\n",
    "repeated header": CSV + CSV,
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_exits_with_cause(tmp_path, message):
    with pytest.raises(SystemExit, match=message):
        write_and_read(tmp_path, INVALID_FILES[message])


def test_iso_dates_give_same_output_from_csv_and_parquet(tmp_path, capsys, monkeypatch):
    params = {"hidden_layer_sizes": (8,), "max_epochs": 1, "early_stopping": False}
    scope = QUICKSTART["run_search"].__globals__
    monkeypatch.setitem(scope, "DCNClassifier", partial(scope["DCNClassifier"], **params))
    table = X.assign(shown=pd.date_range("2026", periods=len(X), freq="5h"), CLICK=y)
    text = table.to_csv(index=False, date_format="%Y-%m-%dT%H:%M:%S")
    outputs = []
    for file_arguments in (text, "table.csv"), (table.to_parquet(), "table.PARQUET"):
        QUICKSTART["run_search"](*write_and_read(tmp_path, *file_arguments))
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert "clock" in outputs[0]
