"""Assembly of the ONNX model: inputs, feature encoding, networks and metadata."""

import json

import numpy as np
import onnx
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass
from onnxscript import GraphBuilder, OpBuilder, ir

from skctr import __version__
from skctr._data.fields.base import Field
from skctr._data.fields.vectors import VectorField
from skctr._inference.model import Model
from skctr._inference.predictor import Predictor
from skctr.export._encoder import (
    apply_quantile_transforms,
    evaluate_time_intercept,
    gather_embeddings,
    gather_target_encodings,
)
from skctr.export._fields import look_up_ids, read_numbers, standardize_vectors
from skctr.export._histories import concat_entries, read_history
from skctr.export._inputs import (
    INTERNAL_PREFIX,
    OFFSET_INPUT,
    InputSpec,
    get_input_specs,
    get_output_name,
)
from skctr.export._networks import OPSET, apply_networks
from skctr.export._operators import ML_DOMAIN, ML_OPSET, add_constant
from skctr.export._text import compute_text_features

_IR_VERSION = 10
_MAX_BYTES = 2**31 - 2**26  # protobuf's limit, minus 64 MiB for the nodes
_BYTES_PER_VOCABULARY_ENTRY, _BYTES_PER_CROSS_ENTRY = 30, 20


def convert_model(predictor: Predictor) -> onnx.ModelProto:
    """Return a self-contained ONNX model that maps raw columns to predictions."""
    model, input_specs = predictor.model, get_input_specs(predictor)
    _validate_size(model)
    onnx_model = ir.Model(
        _build_graph(predictor, input_specs),
        ir_version=_IR_VERSION,
        producer_name="skctr",
        producer_version=__version__,
        metadata_props=_build_metadata(model, input_specs),
    )
    DeduplicateHashedInitializersPass()(onnx_model)  # such as each text column's character table
    ClearMetadataAndDocStringPass()(onnx_model)  # torch's stack traces contain local paths
    proto = ir.to_proto(onnx_model)
    del proto.graph.value_info[:]  # runtimes infer intermediate shapes themselves
    return proto


def _build_graph(predictor: Predictor, input_specs: list[InputSpec]) -> ir.Graph:
    model = predictor.model
    opset_imports = {"": OPSET, ML_DOMAIN: ML_OPSET}
    graph = ir.Graph([], [], nodes=[], opset_imports=opset_imports, name="skctr")
    builder = GraphBuilder(graph)
    # Type inference identifies values by name, so column names are assigned only at the end.
    inputs = {
        spec.name: builder.input(
            f"input_{index}", ir.DataType.from_numpy(np.dtype(spec.dtype)), ["n", spec.width]
        )
        for index, spec in enumerate(input_specs)
    }
    features = _encode_features(builder.op, predictor, inputs)
    if model.incremental_state.has_offsets:
        shape: list[int | str] = ["n", model.objective.n_outputs]
        offsets = builder.input("input_offsets", ir.DataType.DOUBLE, shape)
        features["offsets"] = inputs[OFFSET_INPUT] = offsets
    predictions = apply_networks(builder.op, model, features)

    node_outputs = [value for node in graph.all_nodes() for value in node.outputs]
    for value in [*graph.initializers.values(), *node_outputs]:
        value.name = f"{INTERNAL_PREFIX}{value.name}"
    for name, value in inputs.items():
        value.name = name
    n_columns = len(model.objective.label_encoder.output_names) or 1
    output = builder.op.Identity(predictions)
    output.dtype, output.shape = ir.DataType.DOUBLE, ir.Shape(["n", n_columns])
    builder.add_output(output, get_output_name(model))
    return graph


def _encode_features(
    op: OpBuilder, predictor: Predictor, inputs: dict[str, ir.Value]
) -> dict[str, ir.Value]:
    """Return the named features that :func:`apply_networks` takes."""
    model, schema = predictor.model, predictor.model.schema
    features: dict[str, ir.Value] = {}
    dense_blocks: dict[Field, ir.Value] = {}
    if schema.id_fields:
        field_ids = [
            look_up_ids(op, predictor.lookup, field_index, inputs[str(field.name)])
            for field_index, field in enumerate(schema.id_fields)
        ]
        ids = op.Concat(*(column for column, _ in field_ids), axis=1)
        bags = {index: bag for index, (_, bag) in enumerate(field_ids) if bag is not None}
        for index in schema.histories:
            bags[index], matches = read_history(op, schema, bags[index], inputs)
            dense_blocks[schema.id_fields[index]] = matches
        multi_ids = list(bags.values())
    if schema.histories:
        entry_ids, features["entry_slots"], features["entry_weights"] = concat_entries(
            op, [bags[index] for index in schema.histories], len(schema.id_fields)
        )
    if schema.dense_slices:
        dense_blocks.update(compute_text_features(op, model, inputs).items())
        for field in schema.dense_slices:
            if isinstance(field, VectorField):
                dense_blocks[field] = standardize_vectors(op, field, inputs[str(field.name)])
        features["dense"] = op.Concat(*map(dense_blocks.get, schema.dense_slices), axis=1)
    numeric_columns = [
        read_numbers(op, field, inputs[str(field.name)])
        for field in schema.fields
        if field.has_number
    ]
    if numeric_columns:
        numbers = op.Concat(*numeric_columns, axis=1)
    for index, member in enumerate(model.members):
        encoder = member.encoder
        if schema.id_fields:
            table = add_constant(op, member.module.embedding.table.detach().cpu().numpy())
            features[f"embeddings_{index}"] = gather_embeddings(op, member, table, ids, multi_ids)
        if schema.histories:
            features[f"entries_{index}"] = op.Gather(table, entry_ids)
        if numeric_columns:
            features[f"numbers_{index}"] = apply_quantile_transforms(
                op, encoder.transforms, numbers
            )
        if encoder.target_encoder is not None:
            target_encodings = gather_target_encodings(op, encoder, ids, multi_ids)
            features[f"target_encodings_{index}"] = target_encodings
    time_column = model.time_column
    if time_column is not None and time_column.number_index is not None:
        timestamps = numeric_columns[time_column.number_index]
        if model.routes_by_time:
            features["is_out_of_time"] = op.Greater(timestamps, float(time_column.end))
            if model.incremental_state.has_out_of_time_rows:
                features["is_out_of_time"] = op.Or(features["is_out_of_time"], op.IsNaN(timestamps))
        for index, member in enumerate(model.members):
            if intercept := member.time_intercept:
                features[f"intercepts_{index}"] = evaluate_time_intercept(op, intercept, timestamps)
    return features


def _build_metadata(model: Model, input_specs: list[InputSpec]) -> dict[str, str]:
    """Return JSON for each input's kind and source columns, and for the output's columns."""
    column_names = model.schema.column_names or range(model.schema.n_columns)
    inputs = {}
    for spec in input_specs:
        start = spec.field.column_index
        source_columns = list(column_names[start : start + spec.field.n_columns])
        inputs[spec.name] = {"kind": spec.kind, "columns": source_columns}
    metadata = {"inputs": json.dumps(inputs, default=str)}
    if output_names := model.objective.label_encoder.output_names:
        key = "outputs" if model.objective.is_regression else "classes"
        metadata[key] = json.dumps(output_names, default=str)
    return metadata


def _validate_size(model: Model) -> None:
    """Raise ``ValueError`` if the estimated serialized size exceeds protobuf's limit."""
    n_bytes = _BYTES_PER_VOCABULARY_ENTRY * len(model.vocabulary) + model.vocabulary.strings.nbytes
    n_bytes += sum(ngram_model.table.weights.array.nbytes for ngram_model in model.ngram_models)
    for member in model.members:
        n_bytes += sum(parameter.nbytes for parameter in member.module.parameters())
        n_bytes += _BYTES_PER_CROSS_ENTRY * len(member.encoder.cross_index)
    if n_bytes > _MAX_BYTES:
        raise ValueError(
            f"The exported model would be about {n_bytes / 2**30:.1f} GiB, but ONNX's limit is "
            "2 GiB. Decrease max_categories or embedding_dim, or increase min_frequency."
        )
