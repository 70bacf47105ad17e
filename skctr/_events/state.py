"""What ``EventFeatures`` has fitted, and its conversion to builtins and numpy arrays."""

from collections import ChainMap
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from skctr._data.columns import STRING
from skctr._data.schema_inference import FIELD_TYPES
from skctr._events.log import EventLog
from skctr._events.reader import EventReader, hash_ids
from skctr._events.timeline import Run, Timeline
from skctr._persistence.strings import dump_strings, load_strings

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EventState:
    column_names: list[Any] | None
    reader: EventReader
    windows: dict[str, float]  # lengths in the unit of the times, by label
    history_length: int
    log: EventLog


def dump_state(state: EventState) -> dict[str, Any]:
    reader, log = state.reader, state.log
    fields = [reader.time_field, reader.user_field, *reader.item_fields]
    return {
        "format_version": FORMAT_VERSION,
        "column_names": state.column_names,
        "fields": [[type(field).__name__, asdict(field)] for field in fields],
        "units_per_second": reader.units_per_second,
        "windows": state.windows,
        "history_length": state.history_length,
        "timelines": [list(map(list, timeline.runs)) for timeline in log.timelines],
        "histories": [list(map(list, history.runs)) for history in log.histories],
        "item_strings": dump_strings(pa.array(list(log.item_strings.values()), STRING)),
    }


def load_state(content: dict[str, Any]) -> EventState:
    if content["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This EventFeatures was saved in format {content['format_version']}, but this version "
            f"of skctr reads formats up to {FORMAT_VERSION}. Upgrade skctr."
        )
    field_types = {field_type.__name__: field_type for field_type in FIELD_TYPES}
    time_field, user_field, *item_fields = (
        field_types[type_name](**attributes) for type_name, attributes in content["fields"]
    )
    timelines, histories = (
        [Timeline(tuple(Run(*run) for run in runs)) for runs in content[name]]
        for name in ("timelines", "histories")
    )
    strings = load_strings(*content["item_strings"])
    item_strings = dict(zip(hash_ids(strings).tolist(), strings.to_pylist(), strict=True))
    return EventState(
        content["column_names"],
        EventReader(time_field, user_field, item_fields, content["units_per_second"]),
        content["windows"],
        content["history_length"],
        EventLog(timelines, histories, ChainMap(item_strings)),
    )
