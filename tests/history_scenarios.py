"""Synthetic logs whose labels depend on the rows' histories."""

import numpy as np
import pandas as pd
from tables import sample_labels


def make_match_log(n_rows, n_items=300, max_length=8, seed=0, first_item=0):
    """Return ``X``, ``y`` and the true logits, which are higher if the item is in the history."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(max_length + 1, size=n_rows)
    histories = [(first_item + rng.integers(n_items, size=n)).tolist() for n in lengths]
    items = first_item + rng.integers(n_items, size=n_rows)
    for row in np.flatnonzero((rng.random(n_rows) < 0.4) & (lengths > 0)):
        items[row] = histories[row][rng.integers(lengths[row])]
    logits = np.array([2.5 * (item in h) - 1.5 for item, h in zip(items, histories, strict=True)])
    users = rng.integers(n_items, size=n_rows)
    X = pd.DataFrame({"user": users, "item": items, "history": histories})
    return X, sample_labels(logits, rng), logits


def make_mixed_table(n_rows):
    """Return a log with a column of each kind that the training step computes differently."""
    (X, y, _), rng = make_match_log(n_rows), np.random.default_rng(0)
    return X.assign(
        tags=[list("abc"[:length]) for length in rng.integers(4, size=n_rows)],
        image=list(rng.normal(size=(n_rows, 4))),
        price=rng.random(n_rows),
        timestamp=pd.date_range("2026-01-01", periods=n_rows, freq="h"),
    ), y


def make_growing_histories(n_users, n_steps, n_items=500):
    """Each click joins its user's history. Return ``X``, ``y`` and the true logits, by step."""
    rng, rows = np.random.default_rng(0), []
    shown, clicked = [[] for _ in range(n_users)], [[] for _ in range(n_users)]
    for step, user in np.ndindex(n_steps, n_users):
        is_repeat = step and rng.random() < 0.35
        item = shown[user][rng.integers(step)] if is_repeat else f"i{rng.integers(n_items)}"
        logit = 2.0 * (item in clicked[user]) - 1
        (label,) = sample_labels([logit], rng)
        rows.append((f"u{user}", item, clicked[user].copy(), label, logit))
        shown[user].append(item)
        clicked[user] += [item] * label
    X = pd.DataFrame(rows, columns=["user", "item", "history", "label", "logit"])
    return X, X.pop("label").to_numpy(), X.pop("logit").to_numpy()


def format_ids(X):
    """Return the log with strings as ids."""
    history = [[f"i{item}" for item in items] for items in X["history"]]
    return X.assign(
        user="u" + X["user"].astype(str), item="i" + X["item"].astype(str), history=history
    )
