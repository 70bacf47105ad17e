"""Inspection of a fitted model. The displays need the extra ``skctr[plot]``."""

from skctr.inspection._contribution_display import ContributionDisplay
from skctr.inspection._contributions import contributions
from skctr.inspection._history_display import HistoryDisplay
from skctr.inspection._interaction_display import InteractionDisplay
from skctr.inspection._interactions import feature_interactions

__all__ = [
    "ContributionDisplay",
    "HistoryDisplay",
    "InteractionDisplay",
    "contributions",
    "feature_interactions",
]
