"""The state of a fitted model. All of it is saved."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from skctr._data.schema import Schema
from skctr._data.time_column import TimeColumn
from skctr._features.dynamic_array import DynamicArray
from skctr._features.encoder import FeatureEncoder
from skctr._features.ngram_model import NgramModel
from skctr._features.seen_samples import SeenSampleSketch
from skctr._features.vocabulary import Vocabulary
from skctr._inference.architecture import Architecture
from skctr._inference.integrated_gradients import Baseline
from skctr._inference.time_intercept import TimeIntercept
from skctr._objectives.objective import Objective
from skctr.nn import FieldModel

type FactoredVariances = list[list[np.ndarray]]
"""For each dense weight: the row and column means of its squared gradient, and their weight."""


class ImportanceStatistics(NamedTuple):
    """Measured on rows that the member was not trained on."""

    baseline: Baseline
    loss_reductions: np.ndarray  # one per column
    weight: float  # of the training rows that these statistics represent


class OptimizerState(NamedTuple):
    """What ``partial_fit`` continues from."""

    accumulators: DynamicArray  # Adagrad's, one per embedding
    variances: FactoredVariances
    n_steps: float  # in full batches
    noise_level: float = 1.0  # scales the noise on the embeddings


@dataclass(frozen=True)
class Member:
    """One member of the ensemble: a feature encoder and the module that was trained on it."""

    encoder: FeatureEncoder
    module: FieldModel
    is_out_of_time: bool  # whether it predicts the rows after the training period
    optimizer_state: OptimizerState
    history: list[dict[str, float]]  # one entry per validation step
    importance: ImportanceStatistics
    time_intercept: TimeIntercept | None = None


@dataclass(frozen=True)
class IncrementalState:
    """Describes the rows so far. The first fit sets the units, which every update then uses."""

    n_rows: float
    totals: np.ndarray  # of the label statistics
    weight_unit: float  # the sample_weight of one row
    sample_unit: float  # the number of such rows in one independent sample
    mean_row_weight: float  # the number of samples in an average training row
    seen_samples: SeenSampleSketch
    request_fields: list[int] | None  # the request key, or None if no call had the rows to test
    knot_histograms: list[np.ndarray] = field(default_factory=list)  # by member, once updated
    has_out_of_time_rows: bool = False  # if so, the out-of-time members predict undated rows
    has_offsets: bool = False
    offset_center: np.ndarray | float = 0.0  # as in OffsetBaseline

    @property
    def total_weight(self) -> float:
        """The sum of ``sample_weight`` over the rows so far."""
        return float(self.totals.sum()) * self.sample_unit * self.weight_unit


@dataclass(frozen=True)
class Model:
    schema: Schema
    vocabulary: Vocabulary
    ngram_models: list[NgramModel]  # one per text field
    objective: Objective
    time_column: TimeColumn | None
    architecture: Architecture
    logit_offset: np.ndarray
    incremental_state: IncrementalState
    members: list[Member]  # the out-of-time members come first

    @property
    def routes_by_time(self) -> bool:
        """Whether a row's time selects the members that predict it."""
        return self.members[0].is_out_of_time != self.members[-1].is_out_of_time
