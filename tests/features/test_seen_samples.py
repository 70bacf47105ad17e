"""Replay detection on fingerprints."""

import numpy as np
import pytest

from skctr._features.seen_samples import SeenSampleSketch, make_fingerprints
from skctr._hashing import mix_bits


def fingerprint_rows(values, labels=0):
    keys = mix_bits(mix_bits(np.array(values, np.uint64) + np.uint64(1)))
    return make_fingerprints(keys, np.broadcast_to(labels, len(keys)))


def feed_sketch(sketch, keys):
    replays, sketch = sketch.detect_replays(keys)
    is_new = replays.probabilities < 0.5
    new_rows = SeenSampleSketch.from_rows(keys[is_new], replays.has_conflict[is_new])
    return replays.probabilities, sketch.merge(new_rows)


def test_unique_rows_are_decided_one_by_one():
    _, sketch = feed_sketch(SeenSampleSketch(), fingerprint_rows(range(500)))
    values = np.random.default_rng(0).permutation(np.arange(490, 1000))
    np.testing.assert_array_equal(feed_sketch(sketch, fingerprint_rows(values))[0], values < 500)


def test_sketch_is_bounded_and_detects_replays_of_older_rows():
    _, sketch = feed_sketch(SeenSampleSketch(), fingerprint_rows(range(300_000)))
    probabilities, sketch = feed_sketch(sketch, fingerprint_rows(range(200_000, 350_000)))
    assert len(sketch.recent.keys) + len(sketch.older.keys) <= 2**15
    assert probabilities[:100_000].mean() > 0.995
    assert probabilities[100_000:].mean() < 0.005
    rng, batches = np.random.default_rng(0), []
    for _ in range(50):  # a second pass, in batches that often miss the sample
        probabilities, sketch = feed_sketch(sketch, fingerprint_rows(rng.choice(300_000, 16)))
        batches.append(probabilities)
    assert np.mean(batches) > 0.9
    assert feed_sketch(sketch, fingerprint_rows(range(400_000, 402_000)))[0].mean() < 0.05


@pytest.mark.parametrize("n_values", [30, 300, 3000])
@pytest.mark.parametrize("batch_size", [10, 500])
def test_chance_matches_are_not_replays(n_values, batch_size):
    rng, sketch, batches = np.random.default_rng(0), SeenSampleSketch(), []
    for _ in range(3000 // batch_size):
        keys = fingerprint_rows(
            rng.integers(n_values, size=batch_size), rng.random(batch_size) < 0.2
        )
        probabilities, sketch = feed_sketch(sketch, keys)
        batches.append(probabilities)
    assert np.mean(batches) < 0.02


def test_overlap_is_detected_among_chance_matches():
    rng = np.random.default_rng(0)
    keys = fingerprint_rows(rng.integers(4000, size=4000), rng.random(4000) < 0.2)
    probabilities, _ = feed_sketch(feed_sketch(SeenSampleSketch(), keys[:3000])[1], keys[1000:])
    assert probabilities[:2000].mean() > 0.98
    assert probabilities[2000:].mean() < 0.03
