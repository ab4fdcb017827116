"""Statistics for Prometheus: `REGISTRY.register(Collector(cache))`."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from prometheus_client import registry
from prometheus_client.core import Metric

from kvtier._errors import FailedPreconditionError, InvalidArgumentError
from kvtier._records import CacheStats, LatencyHistogram, TransferStats

__all__ = ["Collector"]


class _Source(Protocol):
    def stats(self) -> CacheStats | TransferStats: ...


class Collector(registry.Collector):
    """Reads a KvCache, a TransferEngine or a PrefixCache at each scrape. Thread-safe.

    It does not keep `source` alive, and reports nothing of it once it is closed.
    """

    def __init__(self, source: _Source, *, labels: Mapping[str, str] | None = None) -> None:
        self._readers: list[_Reader] = []
        self.add(source, labels=labels)

    def add(self, source: _Source, *, labels: Mapping[str, str] | None = None) -> None:
        """Reads one more source, under other labels. A registry takes only one collector."""
        labels = dict(labels or {})
        live = [reader for reader in self._readers if reader.stats() is not None]
        if any(reader.labels == labels for reader in live):
            raise InvalidArgumentError(f"labels is {labels}, as for another source")
        self._readers.append(_Reader(source, labels))

    def collect(self) -> Iterable[Metric]:
        """The metrics of all open sources. The registry calls this."""
        families: dict[str, Metric] = {}  # a scrape may declare each only once
        for reader in self._readers:
            for metric in reader.metrics():
                if families.setdefault(metric.name, metric) is not metric:
                    families[metric.name].samples += metric.samples
        return families.values()


class _Reader:
    def __init__(self, source: _Source, labels: dict[str, str]) -> None:
        self._source = weakref.ref(source)
        self.labels = labels

    def stats(self) -> CacheStats | TransferStats | None:
        source = self._source()
        try:
            return None if source is None else source.stats()
        except FailedPreconditionError:
            return None

    def metrics(self) -> Iterator[Metric]:
        stats = self.stats()
        if isinstance(stats, CacheStats):
            yield from self._requests(stats)
            yield from self._tiers(stats)
            yield from self._storage(stats)
            yield from self._levels(stats)
            stats = stats.transfers
        if stats is not None:
            yield from self._transfers(stats)

    def _metric(
        self, name: str, text: str, values: float | Mapping[str, float], label: str = ""
    ) -> Metric:
        """A counter if `name` ends in _total, or else a gauge."""
        family = name.removesuffix("_total")
        metric = Metric(f"kvtier_{family}", text, "gauge" if family == name else "counter")
        if isinstance(values, Mapping):
            for key, value in values.items():
                metric.add_sample(f"kvtier_{name}", {**self.labels, label: key}, value)
        else:
            metric.add_sample(f"kvtier_{name}", self.labels, values)
        return metric

    def _requests(self, stats: CacheStats) -> Iterator[Metric]:
        yield self._metric("requests_total", "Sequences begun", stats.requests)
        yield self._metric("input_tokens_total", "Tokens of their prompts", stats.input_tokens)
        hits = {tier: getattr(stats, tier).hit_tokens for tier in ("device", "host", "storage")}
        yield self._metric("hit_tokens_total", "Prompt tokens found cached", hits, "tier")
        yield self._latencies(
            backup=stats.backup_latency,
            load=stats.load_latency,
            store=stats.storage.store_latency,
            fetch=stats.storage.fetch_latency,
        )

    def _tiers(self, stats: CacheStats) -> Iterator[Metric]:
        for name, text in {
            "pages": "Pages of the pool",
            "free_pages": "Pages that hold nothing",
            "evictable_pages": "Cached pages that nothing holds",
            "cached_pages": "Pages that a request can find",
            "evictions_total": "Pages evicted",
        }.items():
            field = name.removesuffix("_total")
            values = {"device": getattr(stats.device, field), "host": getattr(stats.host, field)}
            yield self._metric(name, text, values, "tier")
        yield self._metric("dropped_backups_total", "Pages not backed up", stats.dropped_backups)

    def _storage(self, stats: CacheStats) -> Iterator[Metric]:
        for name, text in {
            "queued_pages": "Pages that wait to be stored",
            "prefetch_pages": "Host pages that prefetches hold",
            "stored_pages_total": "Pages stored",
            "dropped_stores_total": "Pages lost before their turn to be stored",
            "failed_stores_total": "Pages that the store did not take",
            "fetched_pages_total": "Pages fetched",
            "failed_fetches_total": "Pages that the store listed but did not deliver",
        }.items():
            value = getattr(stats.storage, name.removesuffix("_total"))
            yield self._metric(f"storage_{name}", text, value)

    def _levels(self, stats: CacheStats) -> Iterator[Metric]:
        for name, text in {
            "failing": "1 if the store's last write or read met an error",
            "queued_pages": "Pages that wait for the store",
            "unstored_pages_total": "Pages that the store refused, or was too slow for",
            "errors_total": "Calls to the store that met an error",
        }.items():
            metric = self._metric(f"store_{name}", text, {})
            for place, level in enumerate(stats.storage.levels):
                labels = {**self.labels, "level": str(place), "store": level.name}
                value = getattr(level, name.removesuffix("_total"))
                metric.add_sample(f"kvtier_store_{name}", labels, float(value))
            yield metric

    def _transfers(self, stats: TransferStats) -> Iterator[Metric]:
        for name, field, text in (
            ("transfers_total", "transfers", "Transfers queued"),
            ("failed_transfers_total", "failed_transfers", "Transfers that ended with an error"),
            ("transfer_bytes_total", "bytes", "Bytes of the transfers queued"),
            ("transfer_busy_seconds_total", "busy_seconds", "Time of transfers on the device"),
            ("transfer_mean_run_pages", "mean_run_pages", "Mean run of adjacent host pages"),
        ):
            values = {"backup": getattr(stats.backup, field), "load": getattr(stats.load, field)}
            yield self._metric(name, text, values, "direction")

    def _latencies(self, **histograms: LatencyHistogram) -> Metric:
        name = "kvtier_latency_seconds"
        metric = Metric(name, "Time from queueing an operation to its end", "histogram")
        for operation, histogram in histograms.items():
            labels = {**self.labels, "operation": operation}
            bounds = [str(2**i / 1e6) for i in range(len(histogram.counts) - 1)] + ["+Inf"]
            for bound, count in zip(bounds, itertools.accumulate(histogram.counts), strict=True):
                metric.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
            metric.add_sample(f"{name}_count", labels, sum(histogram.counts))
            metric.add_sample(f"{name}_sum", labels, histogram.sum_seconds)
        return metric
