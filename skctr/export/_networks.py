"""The ensemble's networks and inverse link, exported by ``torch.onnx`` and inlined."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from onnxscript import OpBuilder, ir
from torch import Tensor

from skctr._inference.model import Model
from skctr._objectives.offsets import apply_offsets
from skctr.nn import Inputs, Members

OPSET = 20
_EXAMPLE_BATCH_SIZE, _N_EXAMPLE_ENTRIES = 3, 5  # torch.export specializes dimensions of size 0 or 1


class _Ensemble(torch.nn.Module):
    """Map encoded features to ``(n, n_outputs)`` float64 predictions.

    ``feature_names`` names the tensors passed to ``forward``. Each is optional:

    - ``embeddings_<member>``: ``(n, n_id_fields, dim)``
    - ``entries_<member>``: ``(n_entries, dim)`` embeddings of the entries of all histories
    - ``entry_slots`` and ``entry_weights``: ``(n_entries,)``, as in ``Members``
    - ``numbers_<member>``: ``(n, n_numbers)``
    - ``target_encodings_<member>``: ``(n, n_id_fields + n_crosses, n_encodings)``
    - ``intercepts_<member>``: ``(n, n_outputs)``, by default that of a row without a time
    - ``dense``: ``(n, n_dense)``, common to all members
    - ``is_out_of_time``: ``(n, 1)``, true for the rows routed to the out-of-time members
    - ``offsets``: ``(n, n_outputs)``, the user's
    """

    def __init__(self, model: Model, feature_names: list[str]) -> None:
        super().__init__()
        modules = (member.module for member in model.members)
        self.members = torch.nn.ModuleList(
            module if module.bias.is_cpu else copy.deepcopy(module).cpu() for module in modules
        )
        self.n_out_of_time = sum(member.is_out_of_time for member in model.members)
        self.objective = model.objective
        self.logit_offset = torch.tensor(model.logit_offset)
        self.feature_names = feature_names
        self.default_intercepts = [
            torch.tensor(member.time_intercept.evaluate(np.array([np.nan])))
            if member.time_intercept
            else 0
            for member in model.members
        ]

    def forward(self, tensors: tuple[Tensor, ...]) -> Tensor:
        features = dict(zip(self.feature_names, tensors, strict=True))
        empty = tensors[0].new_zeros(tensors[0].shape[0], 0, dtype=torch.float32)
        member_logits = []
        for index, module in enumerate(self.members):
            embeddings = features.get(f"embeddings_{index}")
            inputs = Inputs(
                empty.long()
                if embeddings is None
                else embeddings[..., 0],  # only its shape is used
                features.get(f"numbers_{index}", empty),
                features.get(f"target_encodings_{index}"),
                coordinates=features.get("dense"),
            )
            if embeddings is not None and (slots := features.get("entry_slots")) is not None:
                inputs = inputs._replace(members=Members(slots, slots, features["entry_weights"]))
                embeddings = torch.cat([embeddings.flatten(0, 1), features[f"entries_{index}"]])
            intercepts = features.get(f"intercepts_{index}", self.default_intercepts[index])
            member_logits.append(module(inputs, embeddings).mean(1).double() + intercepts)
        if "is_out_of_time" in features:  # the out-of-time members come first
            logits = torch.where(
                features["is_out_of_time"],
                self.objective.average_logits(member_logits[: self.n_out_of_time]),
                self.objective.average_logits(member_logits[self.n_out_of_time :]),
            )
        else:
            logits = self.objective.average_logits(member_logits)
        return apply_offsets(
            self.objective.link,
            lambda shift: self.objective.predict(logits + self.logit_offset + shift),
            features.get("offsets"),
        )


def apply_networks(op: OpBuilder, model: Model, features: dict[str, ir.Value]) -> ir.Value:
    """Return the predictions for ``features``, which are named as in :class:`_Ensemble`."""
    graph = _export_networks(model, list(features))
    while graph.initializers:  # call_inline copies only nodes
        op.builder.graph.register_initializer(graph.initializers.popitem()[1])
    function = ir.Function("skctr", "networks", graph=graph, attributes=[])
    return op.call_inline(function, *features.values())


def _export_networks(model: Model, feature_names: list[str]) -> ir.Graph:
    examples = _make_example_features(model)
    dynamic_shapes = tuple({0: torch.export.Dim.DYNAMIC} for _ in feature_names)
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            _Ensemble(model, feature_names).eval(),
            (tuple(examples[name] for name in feature_names),),
            input_names=feature_names,
            dynamic_shapes={"tensors": dynamic_shapes},
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model.graph


def _make_example_features(model: Model) -> dict[str, Tensor]:
    """Return a batch of zeros for every feature of :class:`_Ensemble`, to trace it with."""
    schema, n_id_fields = model.schema, len(model.schema.id_fields)
    make_zeros = partial(torch.zeros, _EXAMPLE_BATCH_SIZE, dtype=torch.float32)
    examples = {"dense": make_zeros(schema.n_dense), "is_out_of_time": make_zeros(1).bool()}
    examples["offsets"] = make_zeros(model.objective.n_outputs).double()
    examples["entry_slots"] = torch.zeros(_N_EXAMPLE_ENTRIES, dtype=torch.int64)
    examples["entry_weights"] = torch.ones(_N_EXAMPLE_ENTRIES)
    for index, member in enumerate(model.members):
        examples[f"embeddings_{index}"] = make_zeros(n_id_fields, member.module.embedding.dim)
        examples[f"entries_{index}"] = torch.zeros(_N_EXAMPLE_ENTRIES, member.module.embedding.dim)
        examples[f"numbers_{index}"] = make_zeros(schema.n_numbers)
        examples[f"intercepts_{index}"] = make_zeros(model.objective.n_outputs).double()
        if (target_encoder := member.encoder.target_encoder) is not None:
            row_shape = n_id_fields + len(target_encoder.crosses), target_encoder.n_encodings
            examples[f"target_encodings_{index}"] = make_zeros(*row_shape)
    return examples


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Silence warnings about torch internals and torchvision, which users cannot act on."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
