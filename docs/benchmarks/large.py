"""Time out-of-core and distributed training: python docs/benchmarks/large.py [section ...]"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from measure import measure_peak_memory, run_sections, time_call
from scaling import run_in_subprocess
from sklearn.metrics import roc_auc_score
from tables import load_split, make_synthetic_data

from skctr import DCNClassifier

MAX_CARDINALITY = 430_000  # gives about a million ids in twenty million rows


def measure_fit_dataset(directory):
    model = DCNClassifier(max_epochs=1, random_state=0)
    seconds, peak, _ = measure_peak_memory(
        lambda: model.fit_dataset(ds.dataset(directory), "label")
    )
    return seconds, peak, model.fields_["n_categories"].sum()


def report_out_of_core():
    with tempfile.TemporaryDirectory() as directory:
        for file_index in range(20):
            X, y = make_synthetic_data(10**6, max_cardinality=MAX_CARDINALITY, seed=file_index)
            X.assign(label=y).to_parquet(f"{directory}/{file_index}.parquet")
        seconds, peak, n_ids = run_in_subprocess(measure_fit_dataset, directory)
    yield {
        "one epoch": f"`fit_dataset`, 20 million rows, {n_ids:,} ids",
        "rows/s": f"{2e7 / seconds:,.0f}",
        "peak memory": f"{peak / 1e9:.2f} GB",
    }
    X, y = make_synthetic_data(2 * 10**6, max_cardinality=MAX_CARDINALITY)
    seconds, _ = time_call(lambda: DCNClassifier(max_epochs=1, random_state=0).fit(X, y))
    yield {
        "one epoch": "`fit`, 2 million rows in memory",
        "rows/s": f"{len(X) / seconds:,.0f}",
    }


def run_worker(directory):
    """Fit in one single-threaded process, standalone or as a distributed rank."""
    pa.set_cpu_count(1)
    model, dataset = DCNClassifier(random_state=0), ds.dataset(f"{directory}/rows")
    options = {"distributed": "RANK" in os.environ, "checkpoint_dir": os.environ.get("CHECKPOINT")}
    result = time_call(lambda: model.fit_dataset(dataset, "label", **options))
    if os.environ.get("RANK", "0") == "0":
        joblib.dump(result, f"{directory}/result")


def report_distributed():
    (X, y), (X_test, y_test) = load_split("ml1m", "train"), load_split("ml1m", "test")

    def format_row(name, seconds, model):
        auc = roc_auc_score(y_test, model.predict_proba(X_test)[:, 1])
        return {
            "ml1m": name,
            "test AUC": f"{auc:.4f}",
            "seconds": seconds and f"{seconds:.1f}",
            "epochs": model.history_["epoch"].iloc[-1].round(1),
        }

    yield format_row(
        "`fit`, two threads", *time_call(lambda: DCNClassifier(random_state=0).fit(X, y))
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "rows").mkdir()
        frame = X.assign(label=y).sort_values("user_id")
        for file_index, row_indices in enumerate(np.array_split(np.arange(len(frame)), 10)):
            frame.iloc[row_indices].to_parquet(
                f"{directory}/rows/{file_index}.parquet", index=False
            )
        script, env = [__file__, "--worker", directory], os.environ | {"OMP_NUM_THREADS": "1"}
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        for name, launcher in [
            ("`fit_dataset`, one thread", []),
            ("two ranks, one thread each", torchrun),
        ]:
            subprocess.run([sys.executable, *launcher, *script], env=env, check=True)
            yield format_row(name, *joblib.load(f"{directory}/result"))
        env["CHECKPOINT"] = f"{directory}/checkpoint"
        with subprocess.Popen([sys.executable, *script], env=env) as process:
            while not Path(env["CHECKPOINT"], "run.pt").exists():
                time.sleep(3)
            process.kill()
        subprocess.run([sys.executable, *script], env=env, check=True)
        yield format_row(
            "one thread, killed and resumed", "", joblib.load(f"{directory}/result")[1]
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        run_worker(sys.argv[2])
    else:
        run_sections(out_of_core=report_out_of_core, distributed=report_distributed)
