"""Time skctr and other DCN and xDeepFM libraries: python docs/benchmarks/speed.py [section ...]"""

from functools import partial

import numpy as np
import pandas as pd
import speed_peers
import torch
from measure import measure_median_seconds, measure_without_bfloat16, run_sections, time_call
from quality_peers import fill_missing_strings, fit_catboost
from sklearn.preprocessing import OrdinalEncoder
from tables import get_string_columns, load_split, make_synthetic_data
from torch.utils.flop_counter import FlopCounterMode

from skctr import DCNClassifier, XDeepFMClassifier
from skctr._data.table import Table
from skctr._inference.inputs import compute_logits, get_inference_batch_size, iterate_inputs
from skctr._training.precision import select_training_dtype
from skctr.export import to_onnx
from skctr.nn import Inputs
from skctr.nn.linear import linear

VARIANTS = {
    "DCN, vector cross": {"cross_type": "vector"},
    "DCN, matrix cross": {"cross_type": "matrix"},
    "xDeepFM (128, 128)": {"cin_layer_sizes": (128, 128)},
    "xDeepFM (200, 200, 200)": {"cin_layer_sizes": (200, 200, 200)},
    "xDeepFM, ReLU, split-half": {
        "cin_layer_sizes": (128, 128),
        "cin_activation": "relu",
        "cin_split_half": True,
    },
}
DTYPE = select_training_dtype(torch.device("cpu"))


def make_estimator(X, variant, **params):
    common_params = {
        "categorical_features": get_string_columns(X),
        "numeric_embedding": "raw",
        "rate_features": False,
        "early_stopping": False,
        "embedding_dim": speed_peers.EMBEDDING_DIM,
        "hidden_layer_sizes": speed_peers.HIDDEN_LAYER_SIZES,
        "dropout": speed_peers.DROPOUT,
        "batch_size": speed_peers.BATCH_SIZE,
        "batch_norm": False,
        "max_epochs": 3,
        "random_state": 0,
    }
    if "cross_type" in variant:
        return DCNClassifier(n_cross_layers=3, cross_rank=None, **common_params | variant | params)
    return XDeepFMClassifier(**common_params | variant | params)


def encode_features(X):
    codes, values = zip(*(pd.factorize(X[column]) for column in get_string_columns(X)), strict=True)
    return (
        torch.tensor(np.column_stack(codes)),
        encode_dense_features(X),
        [len(v) + 1 for v in values],
    )


def encode_dense_features(X):
    return torch.tensor(X.select_dtypes("number").to_numpy(np.float32)).log1p()


@torch.no_grad()
def measure_matmul_flops():
    a = torch.randn(2048, 2048, dtype=DTYPE)
    return 2 * 2048**3 / measure_median_seconds(lambda: linear(a, a), 10)


def count_flops_per_row(model, ids, dense):
    module, inputs = model.net_.module_, Inputs(ids[:1024] * 0, dense[:1024])
    with FlopCounterMode(display=False) as counter:
        module(
            inputs, torch.zeros(inputs.ids.numel(), 16, dtype=torch.bfloat16, requires_grad=True)
        ).sum().backward()
    return counter.get_total_flops() / 1024


def report_training():
    X, y = make_synthetic_data()
    ids, dense, vocabulary_sizes = encode_features(X)
    labels = torch.tensor(y).float()
    peak_flops = measure_matmul_flops()
    for name, variant in VARIANTS.items():
        is_dcn = "cross_type" in variant
        default_throughput, fused_throughput = {}, {}
        for baseline_name, baseline in speed_peers.build_baselines(vocabulary_sizes, 13, **variant):
            default_throughput[baseline_name] = baseline.measure_training_throughput(
                ids, dense, labels, False, 24 if is_dcn else 5
            )
            if is_dcn:
                fused_throughput[baseline_name] = baseline.measure_training_throughput(
                    ids, dense, labels, True, 24
                )
        model, fastest = make_estimator(X, variant), max(default_throughput.values())

        def measure_throughput():
            return model.max_epochs * len(X) / time_call(lambda: model.fit(X, y))[0]

        throughput = measure_throughput()
        utilization = throughput * count_flops_per_row(model, ids, dense) / peak_flops
        fused_speedup = f"{throughput / max(fused_throughput.values()):.1f}" if is_dcn else ""
        yield {
            "fit, rows/s": name,
            "skctr": f"{throughput:,.0f}",
            **{baseline: f"{value:,.0f}" for baseline, value in default_throughput.items()},
            "speedup vs. fastest": f"{throughput / fastest:.1f}",
            **measure_without_bfloat16(lambda: f"{measure_throughput() / fastest:.1f}"),
            "speedup vs. fastest with fused Adam": fused_speedup,
            f"utilization of {peak_flops / 1e9:,.0f} GFLOP/s": f"{utilization:.0%}",
        }


def report_prediction():
    X, y = make_synthetic_data()
    X_test = make_synthetic_data(200_000, seed=1)[0]
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(
        X[get_string_columns(X)]
    )
    encoding_seconds, codes = time_call(lambda: ordinal.transform(X_test[get_string_columns(X)]))
    ids = torch.tensor(codes).long() + 1
    dense = encode_dense_features(X_test)
    vocabulary_sizes = encode_features(X)[2]
    for name in list(VARIANTS)[:3]:
        # The slow xDeepFM baselines are timed on a subset.
        n_timed_rows = len(X_test) if name.startswith("DCN") else 10_240
        network_seconds = min(
            measure_median_seconds(
                lambda: baseline.predict(ids[:n_timed_rows], dense[:n_timed_rows]), 1
            )
            * len(X_test)
            / n_timed_rows
            for _, baseline in speed_peers.build_baselines(vocabulary_sizes, 13, **VARIANTS[name])
        )
        model = make_estimator(X, VARIANTS[name], max_epochs=1).fit(X, y)
        predictor, module = model._predictor, model._model.members[0].module
        rows = predictor.members[0].encode(predictor.lookup.index_rows(Table(X_test)))
        batches = partial(
            iterate_inputs, rows, get_inference_batch_size(module), module.bias.device
        )
        for scope, skctr_seconds, baseline_seconds in [
            (
                "end to end",
                measure_median_seconds(lambda: model.predict_proba(X_test)),
                encoding_seconds + network_seconds,
            ),
            (
                "forward pass only",
                measure_median_seconds(lambda: compute_logits(module, batches())),
                network_seconds,
            ),
        ]:
            yield {
                "predict_proba, rows/s": f"{name}, {scope}",
                "skctr": f"{len(X_test) / skctr_seconds:,.0f}",
                "fastest baseline": f"{len(X_test) / baseline_seconds:,.0f}",
                "speedup": f"{baseline_seconds / skctr_seconds:.1f}",
            }


def report_latency():
    import onnxruntime

    train, valid = load_split("criteo", "train"), load_split("criteo", "valid")
    catboost, frame = fit_catboost(*train, *valid), fill_missing_strings(valid[0])
    dcn, single_dcn, xdeepfm = (
        model.set_params(random_state=0).fit(*train, X_val=valid[0], y_val=valid[1])
        for model in (DCNClassifier(), DCNClassifier(n_estimators=1), XDeepFMClassifier())
    )
    session = onnxruntime.InferenceSession(to_onnx(dcn).SerializeToString())
    for rows in (frame[:1].copy(), frame[:100].copy()):
        feed = {name: rows[[name]].to_numpy() for name in rows}
        calls = {
            "CatBoost": (catboost.predict_proba, rows),
            "DCN": (dcn.predict_proba, rows),
            "DCN, from dicts": (dcn.predict_proba, rows.to_dict("records")),
            "DCN, `n_estimators=1`": (single_dcn.predict_proba, rows),
            "xDeepFM": (xdeepfm.predict_proba, rows),
            "DCN in onnxruntime": (lambda feed: session.run(None, feed), feed),
        }
        rounds = [
            [measure_median_seconds(partial(*call), 50) for call in calls.values()]
            for _ in range(20)
        ]
        seconds = dict(zip(calls, np.median(rounds, axis=0), strict=True))
        yield {"rows": len(rows)} | {
            name: f"{value * 1e3:.2f} ms ({value / seconds['CatBoost']:.2f})"
            for name, value in seconds.items()
        }


if __name__ == "__main__":
    run_sections(training=report_training, prediction=report_prediction, latency=report_latency)
