"""String columns: ids, parsed values, joined lists, and formats that need a conversion."""

import hashlib
import uuid

import numpy as np
import pandas as pd
import pytest
from tables import assert_same, factorize_table, make_small_dcn, sample_labels

from skctr._data.columns import to_strings
from skctr._data.schema_inference import infer_schema
from skctr._data.table import Table
from skctr._features.integer_encodings import select_integer_encodings

N_ROWS = 600
RNG = np.random.default_rng(0)
SECONDS = RNG.integers(40 * 86_400, size=N_ROWS)
DURATIONS = pd.Series(pd.to_timedelta(SECONDS, unit="s"))
TIMESTAMPS = pd.Timestamp("2025-01-01") + DURATIONS
AMOUNTS = RNG.lognormal(6, 1.2, N_ROWS)
TOKENS = RNG.integers(3000, size=(N_ROWS, 6))


def make_table(values):
    return Table(pd.DataFrame({"value": values}))


def infer_field(values):
    (field,) = infer_schema(make_table(values), "auto").column_fields
    return field


def read_ids(field, values):
    return to_strings(field.read(make_table(values)).ids).to_pylist()


def format_amounts(template):
    """``template`` gets the amount, its integer part and a second integer below 100."""
    return [template.format(amount, int(amount), int(amount * 100) % 100) for amount in AMOUNTS]


@pytest.mark.parametrize(
    "template",
    [
        *["USD {:.2f}", "₹{:.2f}", "{:.2f} kg", "{:.1f}kg", "{:.1f}%", "${:,.2f}", "R$ {:.0f}"],
        *["{:,.0f}", "{:,.2f}", "({:.2f})", "-€{:.2f}", "{:.0f} €", "JPY {:.0f}", "{:.0f}円"],
        *["Rs.{:.2f}", "EUR{:.2f}", "{:.0f} GB", "{:.0f}ml", "{:.1f}°C", "{:.1f}K", "{:.2f}/kg"],
        *[
            "{1},{2:02}",
            "{1},{2:02} €",
            "1.{2:03},50",
            "1\u202f{2:03},{2:02}",
            "{1}'{2}\"",
            "<{:.1f}",
        ],
        *["{1}x{2}", "{1}-{2} km", "{0:.3f}, -{0:.4f}", "POINT({0:.3f} {0:.2f})", "{1},{2} min"],
        *["{0:.2f} {0:.3f} {0:.1f}", "{0:.2f},{0:.3f},{0:.1f}", "{1} sq ft", "{2} {2:03}"],
    ],
)
def test_formatted_amounts_raise_unless_they_repeat_or_are_categorical(template):
    strings = pd.Series(format_amounts(template)).mask(np.arange(N_ROWS) == 3, "n/a")
    with pytest.raises(ValueError, match=r"'value' looks like.*row \d+ holds.*Convert.*category"):
        infer_field(strings)
    for values in (strings.astype("category"), np.tile(strings[:30], 20)):
        field = infer_field(values)
        assert (field.has_id, field.has_number) == (True, False)


def test_mostly_constant_amounts_raise():
    with pytest.raises(ValueError, match="'value' looks like"):
        infer_field(["USD 0.00"] * 30_000 + [f"USD {cents / 100:.2f}" for cents in range(1500)])


@pytest.mark.parametrize(
    "date_format",
    [
        *["%d.%m.%y", "%m-%d-%y", "%d/%b/%Y:%H:%M:%S +0000", "%a %b %d %H:%M:%S %Y", "%d%b%Y"],
        *["%a %b %d %H:%M:%S UTC %Y", "%a, %d %b %Y %H:%M:%S GMT", "%A, %B %d, %Y", "%Y年%m月%d日"],
        *["%d. Januar %Y", "%d de enero de %Y", "%Y. %m. %d.", "%m/%d/%Y %I:%M %p", "%Y-%b-%d"],
        *["%b %d %H:%M:%S", "%I:%M %p", "%I:%M:%S%p", "%H:%M:%S+01:00", "%Hh%M", "%Y%m%d %H:%M x"],
        *["%M:%S", "%H:%M:%S,123", "%Y-%m-%d %H:%M Europe/Paris"],
    ],
)
def test_dates_and_times_that_pandas_cannot_read_unambiguously_raise(date_format):
    with pytest.raises(ValueError, match=r"'value' looks like.*row 0.*to_datetime.*category"):
        infer_field(TIMESTAMPS.dt.strftime(date_format))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (TIMESTAMPS.dt.time, SECONDS % 86_400),
        (TIMESTAMPS.dt.strftime("%H:%M:%S"), SECONDS % 86_400),
        (TIMESTAMPS.dt.strftime(" %H:%M"), SECONDS % 86_400 // 60 * 60),
        (DURATIONS.astype(str), SECONDS),
        ((-DURATIONS).astype(str), -SECONDS),
        ([str(duration.to_pytimedelta()) for duration in DURATIONS], SECONDS),
        ([duration.isoformat() for duration in DURATIONS], SECONDS),
        ([f"{s // 3600}h {s // 60 % 60}m" for s in SECONDS], SECONDS // 60 * 60),
        ([f"{s // 3600} hours, {s // 60 % 60} minutes, {s % 60} sec" for s in SECONDS], SECONDS),
        ([f"{s / 10} min" for s in SECONDS], SECONDS * 6),
    ],
)
def test_times_of_day_and_durations_are_read_as_seconds(values, expected):
    values = pd.Series(values).mask(np.arange(N_ROWS) == 3)
    expected = np.where(values.isna(), np.nan, expected)
    field = infer_field(values)
    for later_values in (values, pd.to_timedelta(expected, unit="s")):
        np.testing.assert_allclose(field.read(make_table(later_values)).numbers, expected)
    assert np.isnan(field.read(make_table(["", None])).numbers).all()
    with pytest.raises(ValueError, match=r"'value' held durations.*row 1 holds '1,5 h'"):
        field.read(make_table(["1 h", "1,5 h"]))


@pytest.mark.parametrize(
    ("n_slots", "expected"), [(48, (True, False)), (200, (True, True)), (1440, (False, True))]
)
def test_times_of_day_keep_their_id_while_they_repeat(n_slots, expected):
    field = infer_field([f"{s // 60:02}:{s % 60:02}" for s in SECONDS % n_slots])
    assert (field.has_id, field.has_number) == expected


IDENTIFIER_FORMATS = {
    **{
        template: template.format
        for template in [
            *["ORD-{:06}", "ORD-{}", "ORD {}", "Order #{}", "row{}", "user_{}", "INV/2025/{:05}"],
            *["user{}@example.com", "{}ab@example.com", "img_{}.jpg", "{}.png", "2025-{:06}"],
            *["https://example.com/item/{}", "{:05}", "{:05}-1234", "{}A", "E{}.9", "v1.2.{}"],
            *["+1-555-{:07}", "(555) 123-{:04}", "123.456.{:03}-01", "{:#x}", "{:032x}", "1{:020}"],
            *[
                "{:08}EU",
                "ORD {} EU",
                "ORD 2026 {:06}",
                "eu|shop|{}",
                "+49 170 {:07}",
                "s{}-2025-01-31T14:05:09",
                "2025-01-31T14:05:09Z#{}",
            ],
            *["00{}.45", "5143608e220cb8{:010x}", "u7:i{}", "req_{}.125", "10.1000/{}"],
        ]
    },
    "uuid": lambda number: uuid.UUID(bytes=hashlib.md5(b"%d" % number).digest()),
    "sequential uuid": lambda number: str(uuid.UUID(int=number)),
    "sha1": lambda number: hashlib.sha1(b"%d" % number).hexdigest(),
    "short hash": lambda number: hashlib.sha1(b"%d" % number).hexdigest()[:8],
    "password hash": lambda number: f"$2b$12${hashlib.md5(b'%d' % number).hexdigest()}",
    "ip": lambda number: f"192.168.{number // 256 % 256}.{number % 256}",
    "mac": lambda number: (0x001122_000000 + number).to_bytes(6).hex(":"),
    "version": lambda number: f"{number % 9 + 1}.{number // 9 % 12 + 1}.{number // 108 % 30}",
    "postcode": lambda number: (
        f"{1000 + number % 9000} {chr(65 + number % 26)}{chr(65 + number % 23)}"
    ),
}


@pytest.mark.parametrize("name", IDENTIFIER_FORMATS)
def test_identifiers_are_read_as_ids(name):
    for numbers in (range(N_ROWS), SECONDS.tolist()):
        values = [IDENTIFIER_FORMATS[name](number) for number in numbers]
        field = infer_field(values)
        assert type(field).__name__ == "CategoricalField"
        assert read_ids(field, values) == list(map(str, values))


@pytest.mark.parametrize("join", [" ".join, ",".join, "|".join, "; ".join, str])
def test_joined_lists_are_read_as_text_unless_they_repeat(join):
    strings = [join(row[: 2 + index % 5]) for index, row in enumerate(TOKENS.astype(str).tolist())]
    assert infer_field(strings).derived_encodings == ["words"]
    assert not infer_field(strings[:30] * 20).derived_encodings


VERSIONS = [f"3.{minor}" for minor in range(120)]
DIAGNOSES = [*map(str, range(100, 400)), "250.0", "250.00", "250.8", "250.83", "V56", "E909"]


@pytest.mark.parametrize(
    "codes", [VERSIONS[:12], VERSIONS, DIAGNOSES, [*DIAGNOSES[:300], "V56", "V57"]], ids=len
)
def test_distinct_strings_are_distinct_ids_even_if_their_number_predicts_the_label(codes):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"value": rng.permutation(codes * 20)})
    labels = pd.to_numeric(X["value"], errors="coerce").rank(pct=True).fillna(0.5).to_numpy()
    schema, data = factorize_table(X, labels)
    selected = select_integer_encodings(schema, Table(X), labels[None], np.ones(len(X)))
    assert selected.id_fields == schema.id_fields
    assert data.uniques[0].strings.take(data.codes[0]).to_pylist() == X["value"].tolist()


def test_unseen_version_is_not_the_id_of_its_number():
    versions = np.tile(VERSIONS[1:10], 40)
    model = make_small_dcn(max_epochs=1).fit(pd.DataFrame({"value": versions}), versions == "3.1")
    X = pd.DataFrame({"value": ["3.1", "3.10", "3.100"]})
    known, unseen, other_unseen = model.predict_proba(X)[:, 1]
    assert known > unseen + 1e-3
    assert_same(unseen, other_unseen)
    assert sorted(model.get_embeddings("value").index) == VERSIONS[1:10]


@pytest.mark.parametrize("template", ["{:.2f}", "{}", "{:g}"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_floats_match_the_decimal_strings_of_the_fit(template, dtype):
    prices = np.tile([10.0, 12.5, 0.99, -3.25, 100.1, 0.0], 5)
    strings = list(map(template.format, prices))
    field = infer_field(strings)
    assert read_ids(field, np.append(prices, np.nan).astype(dtype)) == [*strings, ""]
    assert read_ids(field, [10]) == strings[:1]


def test_floats_raise_if_they_merge_strings_of_the_fit():
    field = infer_field(VERSIONS[:12])
    with pytest.raises(ValueError, match=r"'value' held distinct strings.*Pass it as strings"):
        read_ids(field, [3.1])
    assert read_ids(field, [np.nan]) == [""]


@pytest.mark.parametrize("id_effect", [0, 1])
def test_decimal_strings_keep_their_id_only_if_it_predicts_the_label(id_effect):
    rng = np.random.default_rng(0)
    codes = rng.integers(200, size=4000)
    table = make_table([f"{code / 4:.2f}" for code in codes])
    labels = sample_labels(id_effect * rng.normal(size=200)[codes], rng)
    schema = select_integer_encodings(
        infer_schema(table, "auto"), table, labels[None], np.ones(4000)
    )
    assert (schema.fields[0].has_id, schema.fields[0].has_number) == (id_effect, True)
