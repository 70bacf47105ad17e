"""Tune a DCN in a Pipeline and score it, on synthetic clicks or on your own dataset."""

import argparse
import csv
import io
import sys

import pandas as pd
from sklearn.metrics import get_scorer, log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline

from skctr import DCNClassifier, make_column_encoder
from skctr.datasets import make_clicks


def drop_blanks(frame):
    """Strip the spaces around strings, and drop the empty rows and columns."""
    for name in frame.columns[frame.dtypes.map(lambda dtype: dtype == "str")]:
        frame[name] = frame[name].str.strip().replace("", None)
    return frame.dropna(how="all").dropna(how="all", axis=1)


def read_spreadsheet_csv(path):
    """Clean the cells as strings first, so that padding and empty rows change no dtype."""
    options = {"header": None, "dtype": str, "keep_default_na": False, "skipinitialspace": True}
    first_line = pd.read_csv(path, sep="\x1f", nrows=1, quoting=csv.QUOTE_NONE, **options)[0][0]
    delimiter = csv.Sniffer().sniff(first_line, ",;\t| ").delimiter
    skiprows = int(first_line.startswith("sep="))  # Excel's declaration of the delimiter
    cells = drop_blanks(pd.read_csv(path, sep=delimiter, skiprows=skiprows, **options))
    if delimiter == ";":  # which spreadsheets use where the decimal separator is a comma
        cells = cells.replace(r"^([+-]?\d+),(\d+([eE][+-]?\d+)?)$", r"\1.\2", regex=True)
    return pd.read_csv(io.StringIO(cells.to_csv(header=False, index=False)), low_memory=False)


def read_dataset(path, label):
    is_parquet = path.lower().endswith((".parquet", ".pq"))
    try:
        frame = pd.read_parquet(path) if is_parquet else read_spreadsheet_csv(path)
    except UnicodeDecodeError:
        sys.exit(f'The encoding of {path} is not UTF-8. Save it as "CSV UTF-8", or as Parquet.')
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(
            f"Cannot read {path}: {error}\n"
            "Save it as Parquet, or as UTF-8 CSV with the header first."
        )
    frame = drop_blanks(frame.rename(columns=lambda name: str(name).strip()))
    matches = [name for name in frame if name.casefold() == label.strip().casefold()]
    label = matches[0] if len(matches) == 1 else label
    if label not in frame:
        sys.exit(
            f"{path} has no column {label!r}. "
            f"Its first line must name the columns, and has {list(frame)}."
        )
    if frame[label].isna().any():
        row = frame[frame[label].isna()].iloc[0]
        sys.exit(
            f"Column {label!r} is empty in the row {row.dropna().to_dict()}. "
            "Label or remove the rows whose label is missing."
        )
    class_counts = frame[label].value_counts()
    if class_counts.min() < 5:
        sys.exit(
            f"Column {label!r} holds {class_counts.index.tolist()[-1]!r} in only "
            f"{class_counts.min()} rows. Each class needs at least 5: check for a misspelled label "
            "or a repeated header, and that this is the label column."
        )
    return frame, frame.pop(label)


def run_search(X, y):
    print(f"{len(X):,} rows, {X.shape[1]} columns, classes {y.value_counts().to_dict()}")
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
    # String columns are not marked as categorical, so that the model infers whether they hold
    # ids, dates, numbers or free text.
    sparse = list(X.select_dtypes("category"))
    dense = [name for name in X if name not in sparse]
    pipeline = Pipeline(
        [("encoder", make_column_encoder(dense, sparse)), ("model", DCNClassifier(random_state=0))]
    )
    scoring = "roc_auc" if y.nunique() == 2 else "roc_auc_ovr"
    search = GridSearchCV(
        pipeline, {"model__n_cross_layers": [2, 3]}, scoring=scoring, cv=3, error_score="raise"
    )
    search.fit(X_train, y_train)

    print(search.best_estimator_[-1].fields_.to_string(index=False))
    print("Best parameters:", search.best_params_)
    print(f"Test AUC: {get_scorer(scoring)(search, X_test, y_test):.4f}")
    print(f"Test log loss: {log_loss(y_test, search.predict_proba(X_test)):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a CSV or Parquet file")
    parser.add_argument("label", nargs="?", default="label", help="the column to predict")
    args = parser.parse_args()
    try:
        if args.path:
            run_search(*read_dataset(args.path, args.label))
        else:
            run_search(*make_clicks(20_000, random_state=0))
    except (ValueError, TypeError) as error:
        sys.exit(str(error))
