"""Timing, peak memory, and writing results into the benchmarks page."""

import re
import sys
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import torch

from skctr._training.precision import select_training_dtype

HAS_BFLOAT16 = select_training_dtype(torch.device("cpu")) == torch.bfloat16
PAGE_PATH = Path(__file__).with_name("index.md")
disable_bfloat16 = partial(mock.patch, "skctr._training.precision._MIN_FLOPS_FOR_BFLOAT16", np.inf)


def measure_without_bfloat16(measure):
    """Return an extra table column measured in float32, or none if the CPU lacks bfloat16."""
    if not HAS_BFLOAT16:
        return {}
    with disable_bfloat16():
        return {"ratio without bfloat16": measure()}


def time_call(call):
    """Return the duration of one call in seconds, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure_median_seconds(call, repeats=3):
    """Return the median duration of ``repeats`` calls, after one warm-up call."""
    call()
    return float(np.median([time_call(call)[0] for _ in range(repeats)]))


def measure_peak_memory(call):
    """Return the duration in seconds, the process's peak RSS in bytes, and the result."""
    process, peak, done = psutil.Process(), [0], threading.Event()

    def poll_memory():
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=poll_memory, daemon=True).start()
    seconds, result = time_call(call)
    done.set()
    return seconds, max(peak[0], process.memory_info().rss), result


def publish_table(name, rows):
    """Print a table, and write it between the markers for ``name`` in index.md."""
    table = pd.DataFrame(rows).fillna("").to_markdown(index=False, disable_numparse=True)
    print(f"\n{name}\n{table}", flush=True)
    markers = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE_PATH.write_text(markers.sub(lambda m: f"{m[1]}\n{table}\n\n{m[2]}", PAGE_PATH.read_text()))


def run_sections(**sections):
    """Run the sections named on the command line, or all.

    Each keyword is a marker in index.md, and its value is a function that yields the table rows.
    """
    torch.set_num_threads(min(2, torch.get_num_threads()))
    if unknown := set(sys.argv[1:]) - set(sections):
        sys.exit(f"Unknown sections {unknown}. Choose from {list(sections)}.")
    for name in sys.argv[1:] or sections:
        publish_table(name, list(sections[name]()))
