"""Choosing and downloading the files of a Hub dataset."""

import logging
from pathlib import Path

from dondo.artifacts.dataset_cache import DatasetListing, read_listing, write_listing
from dondo.data.parquet_shard import ParquetShard
from dondo.data.readers.audio_paths import AUDIO_SUFFIXES, find_directory_split
from dondo.data.readers.columns import ReadOptions
from dondo.data.readers.hub_subset import select_subset
from dondo.data.readers.parquet import ShardEntry, list_shard_entries, read_shards
from dondo.data.utterance import Utterance
from dondo.errors import DondoError
from dondo.hub import DatasetSnapshot, convert_hub_errors, format_size

log = logging.getLogger(__name__)


def read_hub_dataset(repo: str, config: str | None, options: ReadOptions) -> list[Utterance] | Path:
    """Return the rows of a Parquet dataset on the Hub, or the download directory of any other dataset.

    Only `options.splits` are downloaded, and of Parquet only enough shards for `options.max_hours`.

    Raises:
        DondoError: If the config or the split does not exist, or the files cannot be downloaded.
    """
    listing, name = _load_listing(repo, config), f"{repo}/{config}" if config else repo
    snapshot = DatasetSnapshot(repo, listing.commit)
    if not listing.declared_splits:
        return _download_directory(snapshot, listing, config, options)
    shards = {ParquetShard(path, snapshot): path for path in listing.declared_splits}
    entries = _select_splits(list_shard_entries(shards, listing.declared_splits, options), options, name)

    def download_and_read(selected: list[ShardEntry], is_subset: bool = True) -> list[Utterance]:
        snapshot.download([entry.path for entry in selected])
        return read_shards(selected, Path(), name, options, is_subset=is_subset)

    if not options.max_hours:
        return download_and_read(entries, is_subset=False)
    total_size = format_size(sum(listing.sizes[entry.path] for entry in entries))
    log.info("%s has %s in %d shards. Selecting enough for %g h.", name, total_size, len(entries), options.max_hours)
    subset = select_subset(entries, listing.sizes, download_and_read, options)
    if is_subset := len(subset) < len(entries):
        subset_size = format_size(sum(listing.sizes[entry.path] for entry in subset))
        log.info("Using %d shards (%s), with the same fraction of dev and test as of train.", len(subset), subset_size)
    return download_and_read(subset, is_subset)


def _load_listing(repo: str, config: str | None) -> DatasetListing:
    """Return the files of the latest commit or, if the Hub is unreachable, of the commit that was last read."""
    from huggingface_hub import HfApi, constants

    cached = read_listing(repo, config)
    with convert_hub_errors(repo):
        try:
            commit = str(HfApi().dataset_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha)
        except Exception:  # As in `convert_hub_errors`.
            if not cached:
                raise
            if not constants.HF_HUB_OFFLINE:
                log.warning("Cannot reach %s on the Hub. Using its cached files.", repo)
            return cached
        if cached and cached.commit == commit:
            return cached
        listing = _fetch_listing(DatasetSnapshot(repo, commit), config)
    write_listing(repo, config, listing)
    return listing


def _fetch_listing(snapshot: DatasetSnapshot, config: str | None) -> DatasetListing:
    import datasets

    repo, commit = snapshot
    if not config and len(configs := datasets.get_dataset_config_names(repo, revision=commit)) > 1:
        raise DondoError(f"{repo} has several configs. Write {repo}:CONFIG, with one of: {', '.join(configs)}.")
    data_files = datasets.load_dataset_builder(repo, config, revision=commit).config.data_files
    declared_splits = {
        url.partition("@")[2].partition("/")[2]: str(split)
        for split, urls in data_files.items()
        for url in urls
        if url.endswith(".parquet")
    }
    files = snapshot.list_files()
    paths = declared_splits or [path for path in files if not config or f"{config}/" in path]
    return DatasetListing(commit, {path: files[path].size for path in paths}, declared_splits)


def _select_splits(entries: list[ShardEntry], options: ReadOptions, name: str) -> list[ShardEntry]:
    present = dict.fromkeys(entry.split or "train" for entry in entries)
    if not options.splits or len(present) < 2:  # A single split may be divided by a column.
        return entries
    # Without this check, a lone dev or test split would be taken for the training rows.
    required = ["train"] if "train" in options.splits else options.splits
    if present.keys().isdisjoint(required):
        raise DondoError(f"{name} has no {required[0]} split. It has: {', '.join(present)}.")
    return [entry for entry in entries if (entry.split or "train") in options.splits]


def _download_directory(
    snapshot: DatasetSnapshot, listing: DatasetListing, config: str | None, options: ReadOptions
) -> Path:
    """Download all manifests, and the audio files that are not in the directory of an unused split."""
    splits = {path: find_directory_split(path) for path in listing.sizes if Path(path).suffix.lower() in AUDIO_SUFFIXES}
    has_split = not set(splits.values()).isdisjoint(options.splits)
    snapshot.download([path for path in listing.sizes if not has_split or splits.get(path) in (None, *options.splits)])
    if not config:
        return snapshot.directory
    if not (directory := next(snapshot.directory.rglob(f"{config}/"), None)):
        raise DondoError(f"{snapshot.repo} has no directory named {config}. Download it, and give its manifest.")
    return directory
