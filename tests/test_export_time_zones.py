"""The ONNX subgraph of the local hour and weekday, without the cost of exporting a network."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from onnxscript import GraphBuilder, ir

from skctr._data.fields.temporal import CalendarField
from skctr.export._convert import OPSET
from skctr.export._fields import read_numbers


@pytest.mark.parametrize("time_zone", ["America/New_York", "+05:30"])
@pytest.mark.parametrize("part", ["hour", "weekday"])
def test_calendar_field_is_local_across_daylight_saving(part, time_zone):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="calendar")
    builder = GraphBuilder(graph)
    field = CalendarField("t", 0, "timestamp", part=part, time_zone=time_zone)
    column = builder.input("t", ir.DataType.DOUBLE, ["n", 1])
    graph.outputs.append(read_numbers(builder.op, field, column))
    model = ir.to_proto(ir.Model(graph, ir_version=10))

    half_hours = pd.Timestamp("2026-01-01").timestamp() + 1800 * np.arange(17_520)
    seconds = np.r_[half_hours, half_hours - 1, -3e8, np.nan]
    local = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(time_zone)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (actual,) = session.run(None, {"t": seconds[:, None]})
    expected = local.hour if part == "hour" else local.day_of_week
    np.testing.assert_array_equal(actual[:, 0], expected)
