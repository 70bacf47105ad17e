"""Stage 2: fit the n-gram models of the text fields, and factorize the chunks."""

from dataclasses import replace

from skctr._data.factorization import FactorizedData, LabeledData
from skctr._data.sources.base import Chunks, RowSource
from skctr._features import ngram_fitting
from skctr._features.ngram_model import NgramModel, TermSlices, fill_text_features
from skctr._training.stages.plan import FitPlan


def initialize_ngram_models(plan: FitPlan, sample: FactorizedData | None) -> list[NgramModel]:
    """``sample`` is the first chunk on rank 0, and None on the other ranks."""
    if not plan.schema.text_fields:
        return []
    min_frequency = plan.context.params.min_frequency
    local_edges = ngram_fitting.compute_bin_edges(sample, min_frequency) if sample else None
    bin_edges = plan.context.group.broadcast(local_edges)
    return [ngram_fitting.make_empty_model(field, bin_edges) for field in plan.schema.text_fields]


def factorize_source(
    plan: FitPlan, source: RowSource, sample: FactorizedData | None, models: list[NgramModel]
) -> tuple[list[NgramModel], Chunks[FactorizedData]]:
    """Return ``models`` after one more pass, and the chunks with their scores.

    An update must commit the models.
    """
    sample = sample if source.n_chunks == 1 else None  # it is reused only if it has all the rows
    terms = None
    if models:
        if sample:
            table = next(source.read_chunks()).drop_zero_weights().table
            terms = ngram_fitting.extract_reusable_terms(plan.schema, table, sample)
        models = _fit_ngram_models(plan, source, sample, models, terms)
    elif sample:
        return [], Chunks(1, [sample].copy)

    def factorize_chunk(chunk: LabeledData) -> FactorizedData:
        chunk = chunk.drop_zero_weights() if sample else chunk
        data = sample or plan.factorize(chunk)
        if not models:
            return data
        dense, groups = data.dense.copy(), plan.get_ngram_groups(data)
        fill_text_features(dense, plan.schema, models, chunk.table, groups, terms)
        return replace(data, dense=dense)

    return models, source.cache_chunks(map(factorize_chunk, source.read_chunks()))


def _fit_ngram_models(
    plan: FitPlan,
    source: RowSource,
    sample: FactorizedData | None,
    models: list[NgramModel],
    terms: TermSlices | None,
) -> list[NgramModel]:
    statistics = plan.objective.statistics
    for chunk in map(LabeledData.drop_zero_weights, source.read_chunks()):
        data = plan.discount_replays(sample or plan.factorize(chunk))
        data = replace(plan.remove_offsets(data), groups=plan.get_ngram_groups(data))
        models = ngram_fitting.update_models(
            models, plan.schema, statistics, chunk.table, data, terms
        )
        if plan.update_rows is None:
            models = [model.commit() for model in models]
    return [ngram_fitting.merge_models(plan.context.group.gather(model)) for model in models]
