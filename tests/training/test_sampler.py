from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dondo.model.attention_metadata import round_up
from dondo.training.data import sampler
from dondo.training.data.dataset import Example, MicrobatchDataset
from dondo.training.data.sampler import DurationBatchSampler
from dondo.training.data.spec_augment import SpecAugment

LENGTHS = st.lists(st.integers(1, 300), min_size=1, max_size=60)


def build_sampler(frames, max_frames=400, seed=0, **options):
    return DurationBatchSampler(frames, ["swh"] * len(frames), max_frames, 0.5, [seed], **options)


def get_epoch(sampler, epoch=0):
    return [step for shard in sampler.generate_epoch(epoch) for step in shard]


def build_examples(frames):
    return [
        Example(lambda length=length: np.ones((length, 160), np.float32), length, 0, np.array([row]))
        for row, length in enumerate(frames)
    ]


@given(LENGTHS, st.integers(50, 900), st.sampled_from([1, 2, 4]))
def test_epoch_contains_each_row_once_within_max_frames(frames, max_frames, stride):
    steps = get_epoch(build_sampler(frames, max_frames, stride=stride), 3)
    assert sorted(row for step in steps for row in step) == list(range(len(frames)))
    assert all(len(step) == 1 or sum(round_up(frames[row], stride) for row in step) <= max_frames for step in steps)


@pytest.mark.parametrize("shard_rows", [30, 8192])
def test_sampler_depends_only_on_seed_and_step(monkeypatch, shard_rows):
    monkeypatch.setattr(sampler, "MAX_SHARD_ROWS", shard_rows)
    frames = np.random.default_rng(0).integers(50, 100, 80).tolist()
    first, second = build_sampler(frames), build_sampler(frames)
    in_order = [first.get_rows(step) for step in range(70)]
    assert [second.get_rows(step) for step in reversed(range(70))] == in_order[::-1]
    assert in_order == [step for epoch in range(6) for step in get_epoch(first, epoch)][:70]
    assert first.steps_per_epoch == pytest.approx(len(get_epoch(first)), abs=2 * (shard_rows < 80))
    assert set(map(frozenset, get_epoch(first, 0))) != set(map(frozenset, get_epoch(first, 1)))
    assert get_epoch(build_sampler(frames, seed=1)) != get_epoch(first)


@pytest.mark.parametrize("capacity_multiple", [1, 128])
@pytest.mark.parametrize(("min_s", "max_s"), [(1, 4), (2, 30), (10, 30)])
def test_microbatches_have_one_capacity_and_under_two_percent_padding(min_s, max_s, capacity_multiple):
    frames = np.random.default_rng(0).integers(50 * min_s, 50 * max_s, 900).tolist()
    sampler = build_sampler(frames, 6000, stride=2)
    dataset = MicrobatchDataset(
        build_examples(frames), sampler, sampler.steps_per_epoch, SpecAugment(), capacity_multiple=capacity_multiple
    )
    layouts = [dataset[index].inputs.metadata for index in range(len(dataset))]
    assert sum(frames) / sum(layout.capacity for layout in layouts) > 0.98
    assert sum(layout.capacity != dataset.typical_capacity for layout in layouts) <= 2


@pytest.mark.parametrize(("balance", "minority_ratio"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_balance_upsamples_the_minority_language(balance, minority_ratio):
    languages = ["swh"] * 900 + ["yor"] * 100
    steps = get_epoch(DurationBatchSampler([100] * 1000, languages, 800, balance, [0]))
    counts = Counter(languages[row] for step in steps for row in step)
    assert (counts.total(), counts["yor"] / 1000) == (1000, minority_ratio)


@given(LENGTHS, st.integers(1, 3), st.integers(1, 3))
def test_processes_and_microbatches_partition_a_steps_rows(frames, process_count, accumulation):
    batches = [
        MicrobatchDataset(
            build_examples(frames), build_sampler(frames), 1, SpecAugment(), accumulation, rank, process_count
        )[index]
        for rank in range(process_count)
        for index in range(accumulation)
    ]
    weighted_rows = [row for batch in batches if batch.ctc_weight for row in batch.labels.tolist()]
    assert sorted(weighted_rows) == sorted(build_sampler(frames).get_rows(0))
    assert sum(batch.ctc_weight * len(batch.labels) for batch in batches) == pytest.approx(process_count)


@given(LENGTHS, st.integers(1, 9))
def test_partition_rows_respects_get_max_part_frames(frames, part_count):
    largest = max(sum(frames[index] for index in part) for part in sampler.partition_rows(frames, part_count))
    assert largest <= sampler.get_max_part_frames(sum(frames), max(frames), part_count) + 1e-9


@given(st.integers(1, 200), st.integers(0, 4), st.integers(0, 99))
def test_spec_augment_handles_any_length_and_never_masks_the_prefix(speech_frames, prefix_length, seed):
    spec_augment, rng = SpecAugment(0.5, 10, 30), np.random.default_rng(seed)
    mask = spec_augment.sample_time_mask(prefix_length + speech_frames, prefix_length, rng)
    assert not mask[:prefix_length].any()
    assert mask.any() == (speech_frames >= 20)
    assert spec_augment.mask_frequencies(np.ones((prefix_length + speech_frames, 160), np.float32), prefix_length, rng)[
        :prefix_length
    ].all()


def test_spec_augment_masks_the_configured_ratio():
    rng = np.random.default_rng(0)
    assert SpecAugment(0.05).sample_time_mask(100_000, 0, rng).mean() == pytest.approx(0.05, rel=0.1)
    masked = SpecAugment(max_frequency_mask_bins=20).mask_frequencies(np.ones((3, 160), np.float32), 0, rng)
    assert 0 < (masked[0, :80] == 0).sum() <= 40
    np.testing.assert_array_equal(masked[:, :80], masked[:, 80:])
