"""One rank of the torchrun test: worker.py DATA_DIR OUTPUT_DIR."""

import os
import sys

import joblib
import pyarrow.dataset as ds

from skctr import DCNClassifier
from skctr._data.sources import dataset as dataset_source

data_directory, output_directory = sys.argv[1:]
rank, dataset = int(os.environ["RANK"]), ds.dataset(data_directory)
dataset_source.CHUNK_CELLS = 120_000
shard = ds.dataset(dataset.files[:1] if rank else dataset.files[1:])
for layout, rank_dataset in {"shared": dataset, "sharded": shard}.items():
    models = [
        DCNClassifier(hidden_layer_sizes=(32,), embedding_dim=8, random_state=seed).fit_dataset(
            rank_dataset, "click", distributed=True
        )
        for seed in range(2)
    ]
    joblib.dump(models, f"{output_directory}/{layout}-{rank}")
