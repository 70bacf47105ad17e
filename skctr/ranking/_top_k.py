"""Selection of each user's best items, one block of users and items at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from skctr._rules import accept_integer, validate_argument
from skctr.ranking._blocks import Block
from skctr.ranking._cross_join import CrossJoin, read_frame
from skctr.ranking._exclusions import Exclusions
from skctr.ranking._scorer import Scorer

_EXCLUDED_SCORE = -np.inf


def rank_top_k(
    model: Any, users: Any, items: Any, k: int, *, exclude: Any = None, output: Any = None
) -> pd.DataFrame:
    """Return each user's ``k`` items with the highest predictions.

    The result is that of a stable sort of the predictions for the cross join of ``users`` and
    ``items``, up to float32 rounding. Temporary memory does not grow with the number of pairs.

    Parameters
    ----------
    model : fitted estimator, Pipeline, search or FrozenEstimator
        A classifier or a regressor that was fitted on a data frame. Its ``EventFeatures`` use only
        their stored events, so candidates are never one another's events.
    users, items : pandas, polars or Arrow table, or list of dicts
        Each column of the model must be in exactly one of them, as a column or an index level.
        Other columns are ignored. ``users`` also holds the context, such as the time.
    k : int
        The length of a list. It is shorter if fewer items remain.
    exclude : table, optional
        Pairs of index labels that are left out, in the columns ``user`` and ``item``, or in columns
        named as the two indexes. Unknown labels are ignored, and 7, 7.0 and "7" are one label.
    output : class, label or quantile, optional
        The output to rank by, if the model has several. A column of ``y`` is given by its name or
        its index.

    Returns
    -------
    DataFrame
        The columns ``user`` and ``item`` hold index labels, or row numbers for a table without an
        index. ``rank`` starts at 1, and ``score`` is the probability or the prediction. The users
        are in their given order.
    """
    validate_argument("rank_top_k", "k", k, accept_integer(1))
    scorer = Scorer(model, output, _select_container(users, items))
    users, items = read_frame(users, "users"), read_frame(items, "items")
    exclude = pd.DataFrame() if exclude is None else read_frame(exclude, "exclude")
    shape = len(users), min(k, len(items))
    scores, item_indices = np.empty(shape), np.empty(shape, np.int64)
    if scores.size:
        join = CrossJoin(users, items, scorer.column_names)
        exclusions = Exclusions(exclude, users, items) if len(exclude) else None
        user_blocks, item_blocks = scorer.split_pairs(join)
        for rows in user_blocks:
            blocks = (Block(rows, columns) for columns in item_blocks)
            block_scores = (_score_block(scorer, join, exclusions, block) for block in blocks)
            scores[rows], item_indices[rows] = select_top_k(block_scores, k)
    user_indices, ranks = is_listed = np.nonzero(scores != _EXCLUDED_SCORE)
    columns = {
        "user": users.index.take(user_indices).to_flat_index(),
        "item": items.index.take(item_indices[is_listed]).to_flat_index(),
        "rank": ranks + 1,
        "score": scores[is_listed],
    }
    return pd.DataFrame(columns, copy=False)


def _score_block(
    scorer: Scorer, join: CrossJoin, exclusions: Exclusions | None, block: Block
) -> np.ndarray:
    scores = scorer.score(join, block)
    if exclusions is not None:
        scores[exclusions.find_pairs(*block)] = _EXCLUDED_SCORE
    return scores


def select_top_k(blocks: Iterable[np.ndarray], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted top ``k`` scores of each row, and their indices, from blocks of columns."""
    score_blocks, index_blocks = list[np.ndarray](), list[np.ndarray]()
    n_columns = 0
    for block in blocks:
        score_blocks.append(block)
        index_blocks.append(np.broadcast_to(n_columns + np.arange(block.shape[1]), block.shape))
        n_columns += block.shape[1]
        if sum(block.shape[1] for block in score_blocks) >= 2 * k:  # amortizes a large k
            scores, indices = np.hstack(score_blocks), np.hstack(index_blocks)
            is_kept = _mask_top_k(scores, k)
            score_blocks = [scores[is_kept].reshape(-1, k)]
            index_blocks = [indices[is_kept].reshape(-1, k)]
    scores, indices = np.hstack(score_blocks), np.hstack(index_blocks)
    order = (-scores).argsort(axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(indices, order, 1)


def _mask_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Select exactly ``k`` entries of each row. Of equal scores, the first ones win."""
    thresholds = np.partition(scores, -k, axis=1)[:, [-k]]
    is_above, is_tied = scores > thresholds, scores == thresholds
    n_free = k - np.count_nonzero(is_above, axis=1, keepdims=True)
    return is_above | (is_tied & (is_tied.cumsum(axis=1, dtype=np.int32) <= n_free))


def _select_container(users: Any, items: Any) -> Callable[[pd.DataFrame], Any]:
    """Return a conversion to the caller's kind of table, which a transformer may depend on."""
    if type(users) is not type(items) or isinstance(users, pd.DataFrame | list | dict):
        return lambda frame: frame
    return type(users) if hasattr(users, "get_columns") else pa.table
