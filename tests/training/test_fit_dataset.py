"""``fit_dataset`` on Arrow datasets."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from tables import (
    assert_same,
    compute_auc,
    compute_log_loss,
    make_click_split,
    make_shop_table,
    make_small_dcn,
)

from skctr._data.sources.csv_reader import make_reader

pytestmark = pytest.mark.usefixtures("small_chunks")


def make_one_epoch_dcn():
    return make_small_dcn(max_epochs=1, early_stopping=False)


def fit_directory(directory, file_format="parquet"):
    return make_one_epoch_dcn().fit_dataset(ds.dataset(directory, format=file_format), "y")


@pytest.mark.any_network
@pytest.mark.parametrize("layout", ["csv", "partitioned", "filtered"])
def test_dataset_layouts_support_weights_and_validation(make_small_classifier, tmp_path, layout):
    X, y = make_shop_table(3000)
    table = pa.table(X.assign(y=np.array(["no", "yes"])[y], w=1.0 + 2 * y))
    file_format, options = "csv" if layout == "csv" else "parquet", {}
    if layout == "partitioned":
        options = {"partitioning": ["shop"], "partitioning_flavor": "hive"}
    ds.write_dataset(table, tmp_path, format=file_format, **options)
    dataset = ds.dataset(tmp_path, format=file_format, partitioning="hive")
    dataset = dataset.filter(ds.field("x") > -2) if layout == "filtered" else dataset
    model = make_small_classifier(max_epochs=2)
    model.fit_dataset(dataset, "y", weight="w", validation=ds.dataset(table[:500]))
    X = X[model.feature_names_in_]
    assert model.classes_.tolist() == ["no", "yes"]
    assert compute_auc(model, X, y) > 0.75
    assert model.predict_proba(X)[:, 1].mean() > y.mean() + 0.1
    with pytest.raises(ValueError, match="column named 'label'"):
        model.fit_dataset(dataset, "label")


def test_reader_matches_arrow_on_partition_keys_missing_columns_and_casts(tmp_path):
    for click, columns in enumerate([{"a.b": pa.array([1, 2], pa.int8())}, {"c": [["x"], []]}]):
        partition_directory = tmp_path / f"click={click}" / "day=mon"
        partition_directory.mkdir(parents=True)
        pq.write_table(pa.table(columns), partition_directory / "0.parquet")
    types = {"a.b": pa.int64(), "c": pa.list_(pa.string()), "click": pa.int32()}
    schema = pa.schema(types | {"day": pa.dictionary(pa.int32(), pa.string())})
    partitioning = ds.HivePartitioning(pa.schema(list(schema)[2:]), {"day": pa.array(["mon"])})
    dataset = ds.dataset(tmp_path, schema, partitioning=partitioning)
    for names in (schema.names, ["click"]):
        file_batches = make_reader(dataset).read_batches(names)
        rows = [row for file_batch in file_batches for row in file_batch.batch.to_pylist()]
        assert rows == dataset.to_table(names).to_pylist()


def test_loss_is_invariant_to_sorting_a_row_group_by_label(tmp_path):
    X, y, X_test, y_test = make_click_split(15_000)

    def compute_test_loss(rows, is_filtered=False):
        rows.to_parquet(tmp_path / "log.parquet")
        dataset = ds.dataset(tmp_path / "log.parquet")
        dataset = dataset.filter(ds.field("position") > -1) if is_filtered else dataset
        model = make_small_dcn(max_epochs=2).fit_dataset(dataset, "click")
        return compute_log_loss(model, X_test, y_test)

    rows = X.assign(click=y)
    unsorted_loss = compute_test_loss(rows)
    for is_filtered in (False, True):
        assert compute_test_loss(rows.sort_values("click"), is_filtered) < 1.015 * unsorted_loss


def test_pandas_metadata_excludes_the_index_and_keeps_integer_categories(tmp_path):
    X, y = make_shop_table()
    X = X.astype({"shop": "category"}).set_index(pd.Index(np.arange(600)[::-1] * 3, name="row"))
    X.assign(y=y).to_parquet(tmp_path / "0.parquet")
    model, reference = fit_directory(tmp_path), make_one_epoch_dcn().fit(X, y)
    pd.testing.assert_frame_equal(model.fields_, reference.fields_)
    assert_same(model.predict_proba(X), reference.predict_proba(X))


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_column_types_are_unified_across_files_as_by_pandas_concat(tmp_path, file_format):
    (X, y), rng = make_shop_table(900), np.random.default_rng(0)
    X = X.assign(y=y, hash=X["shop"].astype("uint64") + np.uint64(2**63))
    strings = rng.choice(["a", "NA", "007"] if file_format == "parquet" else ["a", "007"], 300)
    digit_strings = np.arange(300).astype(str)
    frames = [
        X[:300].assign(note=np.nan, price=np.arange(300) % 7, code=pd.Categorical(["007"] * 300)),
        X[300:600].assign(note=strings, price=rng.random(300), code=pd.Categorical(digit_strings)),
        X[600:].assign(note=None, price=np.int8(3), code=pd.Categorical(strings)),
    ]
    for index, frame in enumerate(frames):
        getattr(frame, f"to_{file_format}")(tmp_path / f"{index}.{file_format}", index=False)
    X = pd.concat(frames).astype({"code": "category"}).drop(columns="y")
    model, reference = fit_directory(tmp_path, file_format), make_one_epoch_dcn().fit(X, y)
    pd.testing.assert_frame_equal(model.fields_, reference.fields_)
    assert set(model.get_embeddings("hash").index) == set(X["hash"])
    assert_same(model.predict_proba(X), reference.predict_proba(X))


def test_incompatible_column_types_raise_with_column_and_file_names(tmp_path):
    X, y = make_shop_table()
    X.assign(y=y).to_parquet(tmp_path / "first.parquet")
    X.assign(y=y, x=pd.Timestamp("2026")).to_parquet(tmp_path / "second.parquet")
    with pytest.raises(ValueError, match=r"'x' holds double in .*first.* timestamp.* in .*second"):
        fit_directory(tmp_path)


@pytest.mark.parametrize("is_filtered", [False, True])
def test_last_validation_split_orders_partitions_numerically(tmp_path, is_filtered):
    X, y = make_shop_table(2400)
    day = np.arange(1, 13).repeat(200)
    table = pa.table(X.assign(y=np.where(day == 12, 1 - y, y), day=day))
    ds.write_dataset(
        table, tmp_path, format="parquet", partitioning=["day"], partitioning_flavor="hive"
    )
    dataset = ds.dataset(tmp_path, partitioning="hive")
    dataset = dataset.filter(ds.field("day") > 0) if is_filtered else dataset
    model = make_small_dcn(validation_split="last", validation_fraction=1 / 12, max_epochs=1)
    assert model.fit_dataset(dataset, "y").history_["val_auc"].iloc[-1] < 0.4


def test_single_group_in_several_chunks_raises_if_it_is_held_out(monkeypatch):
    monkeypatch.setattr("skctr._data.sources.dataset.CHUNK_CELLS", 3000)
    X, y = make_shop_table()
    dataset = ds.dataset(pa.table(X.assign(y=y, session="only")))
    with pytest.raises(ValueError, match=r"All rows fell into the validation set.*one group"):
        make_small_dcn(max_epochs=1, n_estimators="auto").fit_dataset(
            dataset, "y", groups="session"
        )
