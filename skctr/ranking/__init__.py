"""Training rows from a log of positives, and top-k lists from a fitted model."""

from skctr.ranking._negatives import sample_negatives
from skctr.ranking._top_k import rank_top_k

__all__ = ["rank_top_k", "sample_negatives"]
