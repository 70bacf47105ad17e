"""The static training step: its operators, its padded batches and its compilation."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from history_scenarios import make_match_log, make_mixed_table
from skorch.callbacks import BatchScoring, Freezer, LRScheduler
from tables import make_small_dcn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from skctr._features.rows import EncodedRows, PackedIds
from skctr._training.acceleration import CudaGraphRunner
from skctr._training.batches import BatchLoader
from skctr._training.optimizer import RowWiseOptimizer
from skctr._training.stages import initialization
from skctr._training.step import TrainingStep
from skctr._training.trainer import Trainer
from skctr.nn import DCN, FieldEmbedding, FieldModel

PARAMS = {"monotonic_cst": {"price": 1}, "max_combinations": 0, "out_of_time_only": True}


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its host arguments and the shapes of its tensors, by step."""

    def __init__(self):
        super().__init__()
        self.steps = [[]]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        arguments = tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), (args, kwargs))
        if operator.namespace != "profiler":
            self.steps[-1].append((operator, arguments))
        if operator is torch.ops.aten._fused_adamw_.tensor_lr:
            return None  # older versions of torch have no meta kernel for it
        return operator(*args, **kwargs or {})


class ValidationReached(Exception):
    pass


@pytest.mark.parametrize(
    ("fits_on_device", "dtype"), [(True, torch.bfloat16), (False, torch.float32)], ids=str
)
def test_steps_dispatch_identical_operators_and_read_nothing_back(
    make_one_epoch_classifier, fits_on_device, dtype, monkeypatch
):
    """Tensors on the meta device have no values, so that every read raises."""
    recorder, run_training = OperatorRecorder(), Trainer.run_training

    def record_training(net, context):
        context.hooks.append(lambda state: recorder.steps.append([]))
        context.state.average.stride = 1
        with recorder:
            run_training(net, context)

    def stop_at_validation(net, context, epoch):
        raise ValidationReached

    monkeypatch.setattr("skctr._training.context.resolve_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr("skctr._training.batches._fits_on_device", lambda *_: fits_on_device)
    monkeypatch.setattr(initialization, "select_training_dtype", lambda *_: dtype)
    tracker = SimpleNamespace(offsets=torch.empty(100, 1, device="meta"))
    monkeypatch.setattr(initialization, "initialize_tracker", lambda *_: tracker)
    monkeypatch.setattr(Trainer, "run_training", record_training)
    monkeypatch.setattr(Trainer, "_validate", stop_at_validation)
    callbacks = [LRScheduler("ExponentialLR", gamma=0.5)]
    with pytest.raises(ValidationReached):  # after batches of 101, 101, 100 and 100 rows
        make_one_epoch_classifier(callbacks=callbacks, **PARAMS).fit(*make_mixed_table(402))
    _, second_step, *later_steps, _ = recorder.steps
    assert len(second_step) > 100
    assert later_steps == [second_step] * 2


def test_compiled_step_has_no_graph_break_and_equals_the_eager_step(
    make_one_epoch_classifier, monkeypatch
):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    X, y = make_mixed_table(402)
    model = make_one_epoch_classifier(compile=True, max_epochs=2, **PARAMS)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    expected = model.fit(X, y).predict_proba(X)
    options = {"backend": record_graph, "fullgraph": True}
    monkeypatch.setattr(torch, "compile", partial(compile_function, **options))
    np.testing.assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=1e-4)
    assert len(graphs) == 3  # the embedding lookup, the loss and the embedding update, once each
    model.partial_fit(X, y)
    assert len(graphs) == 3


class EmulatedCudaGraph(TorchDispatchMode):
    """Replays the captured operators, with the same host values and on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        call = operator, args, kwargs or {}, result
        self.calls.append(tree_map_only(torch.Tensor, torch.Tensor.detach, call))
        return result

    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # unlike a real capture, this one has run the step
            return
        for operator, args, kwargs, captured in self.calls:
            results = tree_leaves(operator(*args, **kwargs))
            for destination, source in zip(tree_leaves(captured), results, strict=True):
                if torch.is_tensor(source) and source.data_ptr() != destination.data_ptr():
                    destination.copy_(source)


def test_replayed_steps_equal_eager_steps(monkeypatch):
    graphs, initialize_step = [], TrainingStep.__init__

    def capture(graph, **kwargs):
        graphs.append(graph)
        return graph

    def initialize_with_graph(step, *args):
        initialize_step(step, *args)
        step._graph_runner = CudaGraphRunner(torch.device("cpu"))

    X, y = make_mixed_table(402)
    callbacks = [
        LRScheduler("ExponentialLR", step_every="batch", gamma=0.9),
        Freezer("*table", at=3),
    ]
    model = make_small_dcn(compile=True, max_epochs=3, batch_size=64, early_stopping=False)
    model.set_params(callbacks=callbacks, batch_norm=True, **PARAMS)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)  # as a GPU draws its noise
    expected, expected_history = model.fit(X, y).predict_proba(X), model.history_
    for name in ("Stream", "current_stream", "stream", "device"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedCudaGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(TrainingStep, "__init__", initialize_with_graph)
    np.testing.assert_array_equal(model.fit(X, y).predict_proba(X), expected)
    assert model.history_.equals(expected_history)
    assert [graph.replay_count for graph in graphs] == [14 - 3, 7 - 2]  # the freezer recaptures


def test_padding_is_hidden_from_callbacks_and_deferred_losses_are_recorded(monkeypatch):
    def count_rows(net, X, y):
        assert len(net.predict_proba(X)) == len(y)
        return len(y)

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    scorers = [
        BatchScoring(
            count_rows, name=f"n_rows_{use_caching}", on_train=True, use_caching=use_caching
        )
        for use_caching in (True, False)
    ]
    model = make_small_dcn(compile=True, batch_size=128, max_epochs=1, early_stopping=False)
    deferred, observed = (
        model.set_params(callbacks=callbacks)
        .fit(*make_match_log(402)[:2])
        .net_.history[0]["batches"]
        for callbacks in (None, scorers)
    )
    for name in ("train_batch_size", "n_rows_True", "n_rows_False"):
        assert [batch[name] for batch in observed] == [101, 101, 100, 100]
    assert [batch["train_loss"] for batch in deferred] == [b["train_loss"] for b in observed]
    assert {type(batch["train_loss"]) for batch in deferred} == {float}


def make_loader(n_rows, list_fraction, rng):
    """Return rows of three id fields. The second is a history of the first, and the third a bag."""
    lengths = rng.integers(1, 9, n_rows) * (rng.random(n_rows) < list_fraction)
    n_entries = lengths.sum()
    multi_ids = PackedIds(
        np.append(0, lengths.cumsum()),
        rng.integers(1, 3, n_entries, np.int16),
        rng.integers(3, 20, n_entries, np.int32),
        rng.uniform(0.1, 1, n_entries).astype(np.float32),
    )
    ids, numbers = rng.integers(3, 20, (n_rows, 3), np.int32), np.zeros((n_rows, 0), np.float32)
    rows, y = EncodedRows(ids, numbers, None, None, multi_ids), rng.normal(size=n_rows)
    return BatchLoader(rows, y, rng.random(n_rows) / 16, None, torch.device("cpu"))


def train_on_batches(batches):
    torch.manual_seed(0)
    embedding = FieldEmbedding(20, 3, 4, histories={1: 0})
    module = FieldModel(embedding, [DCN(4, 4, hidden_layer_sizes=(4,))])
    embedding.table.data.normal_()
    counts = torch.full((20,), 1e14)  # for no noise
    settings = {"lr": 0.01, "embedding_lr": 0.2, "l2": 1e13, "batch_fraction": 1e-14}
    optimizer = RowWiseOptimizer(module, counts, torch.ones(20), batch_size=16, seed=0, **settings)
    for batch in batches:
        optimizer.zero_grad()
        logits = module(batch.inputs, optimizer.gather_embeddings(batch.inputs, batch.weights))
        ((logits.flatten() - batch.y).square() * batch.weights).sum().backward()
        optimizer.step()
    return module.state_dict()


@pytest.mark.parametrize(
    ("n_rows", "list_fraction"), [(50, 1), (64, 0.5), (33, 0.05), (17, 0), (5, 1)]
)
def test_padded_batches_have_one_shape_and_train_the_same_weights(n_rows, list_fraction):
    loader = make_loader(n_rows, list_fraction, np.random.default_rng(n_rows))
    n_batches = -(-n_rows // 16)
    padded = list(loader.iterate_padded(n_batches, 16, np.random.default_rng(0)))
    assert len({(batch.y.shape, batch.inputs.all_ids().shape) for batch in padded}) == 1
    expected = train_on_batches(loader.iterate_shuffled(n_batches, np.random.default_rng(0)))
    torch.testing.assert_close(train_on_batches(padded), expected, rtol=0, atol=1e-4)
