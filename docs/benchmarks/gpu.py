"""Check and time a GPU: python docs/benchmarks/gpu.py [section ...]

The sections are gpu-losses and gpu-speed. Without a GPU, they run on the CPU with few rows.
"""

import platform
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from measure import measure_median_seconds, run_sections, time_call
from sklearn.metrics import log_loss
from tables import get_string_columns, make_synthetic_data
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DCNv2
from torch_rechub.trainers import CTRTrainer

from skctr import DCNClassifier, XDeepFMClassifier

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROW_COUNTS = [30_000, 1_000_000, 10_000_000] if DEVICE == "cuda" else [3000]
N_TEST_ROWS = min(200_000, ROW_COUNTS[-1])
N_THREADS = torch.get_num_threads()
MAX_LOSS_DIFFERENCE = 0.01  # relative to the CPU's


class RechubClassifier:
    """torch-rechub's DCN-V2 and trainer, with the layer sizes and batch size of a skctr model.

    Its batches are slices of tensors on the device, which is faster than its own data loader.
    """

    def __init__(self, model):
        self.batch_size, self.dim = model.net_.batch_size, model.net_.module_.embedding.dim
        layers = model.net_.module_.networks[0].mlp
        self.sizes = [layer.out_features for layer in layers if isinstance(layer, torch.nn.Linear)]

    def fit(self, X, y):
        self.vocabularies = {name: pc.unique(pa.array(X[name])) for name in get_string_columns(X)}
        features = [
            SparseFeature(name, len(self.vocabularies[name]) + 1, self.dim)
            if name in self.vocabularies
            else DenseFeature(name)
            for name in X
        ]
        module = DCNv2(features, 2, {"dims": self.sizes, "dropout": 0.1}, num_experts=1)
        self.trainer = CTRTrainer(module, device=DEVICE)
        labels = torch.tensor(y, device=DEVICE).split(self.batch_size)
        batches = list(zip(self.make_batches(X), labels, strict=True))
        self.epoch_seconds = [
            time_call(lambda: self.trainer.train_one_epoch(batches))[0] for _ in range(2)
        ]
        return self

    @torch.inference_mode()
    def predict_proba(self, X):
        return torch.cat(list(map(self.trainer.model.eval(), self.make_batches(X)))).cpu().numpy()

    def make_batches(self, X):
        columns = {}
        for name in X:
            if name in self.vocabularies:
                values = pc.index_in(pa.array(X[name]), self.vocabularies[name]).fill_null(-1)
                values = values.to_numpy() + 1
            else:
                values = np.log1p(X[name].to_numpy(np.float32))
            columns[name] = torch.tensor(values, device=DEVICE).split(self.batch_size)
        batches = zip(*columns.values(), strict=True)
        return [dict(zip(columns, batch, strict=True)) for batch in batches]


def report_losses():
    """Raise if a default fit on the device has another test loss than on the CPU."""
    torch.set_num_threads(N_THREADS)
    X, y = make_synthetic_data(ROW_COUNTS[0])
    X_test, y_test = make_synthetic_data(N_TEST_ROWS, seed=1)
    settings = {
        "CPU": {"device": "cpu"},
        "GPU": {"device": DEVICE},
        "GPU, `compile=True`": {"device": DEVICE, "compile": True},
    }
    for estimator in DCNClassifier, XDeepFMClassifier:
        row, losses = {f"test log loss (fit), {len(X):,} rows": f"`{estimator.__name__}`"}, []
        for name, params in settings.items():
            seconds, model = time_call(lambda: estimator(random_state=0, **params).fit(X, y))
            losses.append(log_loss(y_test, model.predict_proba(X_test)))
            row[name] = f"{losses[-1]:.4f} ({seconds:.1f} s)"
        np.testing.assert_allclose(losses, losses[0], rtol=MAX_LOSS_DIFFERENCE)
        yield row


def report_speed():
    """Fit one member for two epochs. The first includes compilation and other one-time costs."""
    torch.set_num_threads(N_THREADS)
    X_test, y_test = make_synthetic_data(N_TEST_ROWS, seed=1)
    params = {"n_estimators": 1, "max_epochs": 2, "early_stopping": False, "random_state": 0}
    for n_rows in ROW_COUNTS:
        X, y = make_synthetic_data(n_rows)
        results = {}
        for name, compile in {"skctr": False, "skctr, `compile=True`": True}.items():
            model = DCNClassifier(device=DEVICE, compile=compile, **params)
            fit_seconds = time_call(lambda: model.fit(X, y))[0]
            results[name] = model, fit_seconds, model.net_.history[:, "dur"]
        peer = RechubClassifier(model)
        results["torch-rechub"] = peer, time_call(lambda: peer.fit(X, y))[0], peer.epoch_seconds
        for name, (fitted, fit_seconds, epoch_seconds) in results.items():
            prediction_seconds = measure_median_seconds(lambda: fitted.predict_proba(X_test), 1)
            yield {
                "rows": f"{n_rows:,}",
                "batch size": f"{peer.batch_size:,}",
                "library": name,
                "fit, s": f"{fit_seconds:.1f}",
                "first epoch, s": f"{epoch_seconds[0]:.2f}",
                "second epoch, s": f"{epoch_seconds[1]:.2f}",
                "speedup of the second epoch": f"{peer.epoch_seconds[1] / epoch_seconds[1]:.1f}",
                "predictions, rows/s": f"{N_TEST_ROWS / prediction_seconds:,.0f}",
                "test log loss": f"{log_loss(y_test, fitted.predict_proba(X_test)):.4f}",
            }


if __name__ == "__main__":
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "torch-rechub"))
    print(f"{hardware}, {N_THREADS} threads, Python {platform.python_version()}, {libraries}")
    run_sections(**{"gpu-losses": report_losses, "gpu-speed": report_speed})
