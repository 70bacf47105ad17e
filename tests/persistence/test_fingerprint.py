"""The digest that decides whether a checkpoint's settings are unchanged."""

import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_selector
from sklearn.metrics import fbeta_score, make_scorer
from skorch import callbacks as cb

from skctr._persistence.fingerprint import compute_fingerprint


def run_script(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["schedule"]


def make_cycle(value):
    callback = cb.Callback()
    callback.state = [callback, threading.Lock(), value]
    return callback


@pytest.mark.parametrize(
    "make_setting",
    [
        lambda value: cb.LRScheduler("ExponentialLR", gamma=1 / value),
        lambda value: cb.LRScheduler(
            [torch.optim.lr_scheduler.StepLR, cb.WarmRestartLR][value - 2]
        ),
        lambda value: cb.LRScheduler("LambdaLR", lr_lambda=lambda epoch: value**-epoch),
        lambda value: cb.EpochScoring(make_scorer(fbeta_score, beta=value)),
        lambda value: cb.Initializer("*", partial(torch.nn.init.constant_, val=value)),
        lambda value: cb.Initializer("*", torch.full((2,), value).copy_),
        lambda value: cb.Freezer({"*table", f"*{value}*"}),
        lambda value: run_script(f"schedule = lambda epoch: {value} ** -epoch"),
        lambda value: run_script(f"def schedule(epoch, base={value}): return base ** -epoch"),
        lambda value: run_script(f"B = {value}\ndef schedule(n): return sum(B for _ in range(n))"),
        lambda value: make_column_selector("x" * value),
        lambda value: np.arange(5000) == 2000 + value,
        lambda value: pd.DataFrame({"user": ["a", "b" * value], "price": 1.5}),
        make_cycle,
    ],
)
def test_fingerprint_depends_on_content_and_not_on_identity(make_setting):
    settings = [make_setting(value) for value in (2, 2, 3)]
    first, equal, different = map(compute_fingerprint, settings)
    assert first == equal != different
