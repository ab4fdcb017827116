#include "replay/report.h"

#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/json_line.h"
#include "common/quantity.h"

namespace kvtier::tools::replay {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kGB = 1e9;

// One direction of the link. Rates are in GB/s.
struct LaneFigures {
  const char* name;
  const LaneStats& stats;
  std::optional<double> ceiling;

  std::optional<double> Rate() const {
    if (stats.busy_time <= absl::ZeroDuration()) return std::nullopt;
    return stats.bytes() / absl::ToDoubleSeconds(stats.busy_time) / kGB;
  }
  std::optional<double> OfCeiling() const {
    if (!Rate() || !ceiling) return std::nullopt;
    return *Rate() / *ceiling;
  }
};

std::array<LaneFigures, 2> FiguresOf(const ReplayResult& result) {
  std::array<LaneFigures, 2> lanes = {
      {{"load", result.cache.transfers.load}, {"backup", result.cache.transfers.backup}}};
  if (result.ceiling) {
    lanes[0].ceiling = result.ceiling->load / kGB;
    lanes[1].ceiling = result.ceiling->backup / kGB;
  }
  return lanes;
}

// To 12 digits, or null.
Json Real(std::optional<double> value) {
  if (!value || !std::isfinite(*value)) return nullptr;
  return Json::parse(absl::StrFormat("%.12g", *value));
}

Json GroupsJson(const ModelGeometry& geometry) {
  Json groups = Json::array();
  for (const LayerGroup& group : geometry.groups()) {
    groups.push_back({{"kind", GroupKindName(group.kind)},
                      {"window", group.window},
                      {"layers", group.geometry.layers()},
                      {"dtype", DTypeName(group.geometry.dtype())},
                      {"page_bytes", group.geometry.page_bytes()}});
  }
  return groups;
}

// The settings, and then `results`.
template <typename Result>
std::string JsonReport(const Setup& setup, const Result& result, const Json& results) {
  const Model& model = setup.model;
  Json report = {{"workload", result.workload},
                 {"model", model.name},
                 {"warnings", result.notes.warnings},
                 {"tp", setup.options.ranks},
                 {"layers", model.geometry.layers()},
                 {"page_size", model.geometry.page_size()},
                 {"page_bytes", model.page_bytes()},
                 {"full_bytes_per_token", model.full_bytes_per_token()},
                 {"window_tokens", model.window_tokens()},
                 {"window_bytes_per_token", model.window_bytes_per_token()},
                 {"state_bytes", model.state_bytes()},
                 {"groups", GroupsJson(model.geometry)}};
  if (result.sequence_tokens > 0) report["sequence_tokens"] = result.sequence_tokens;
  if (result.notes.sessions) report["sessions"] = NameOf(*result.notes.sessions);
  report.update(results);
  return JsonLine(report) + "\n";
}

template <typename Result>
std::string DescribeTraffic(const Result& result) {
  if (!result.notes.sessions) return result.workload;
  return absl::StrCat(result.workload, " (sessions as ", NameOf(*result.notes.sessions), ")");
}

Json LaneJson(const LaneFigures& lane) {
  return {{"transfers", lane.stats.transfers},
          {"bytes", lane.stats.bytes()},
          {"direct_bytes", lane.stats.direct_bytes},
          {"staged_bytes", lane.stats.staged_bytes},
          {"mapped_bytes", lane.stats.mapped_bytes},
          {"mean_run_pages", Real(lane.stats.mean_run_pages)},
          {"busy_seconds", Real(absl::ToDoubleSeconds(lane.stats.busy_time))},
          {"busy_gb_per_s", Real(lane.Rate())},
          {"ceiling_gb_per_s", Real(lane.ceiling)},
          {"ceiling_ratio", Real(lane.OfCeiling())}};
}

std::string ReplayJson(const Setup& setup, const ReplayResult& result) {
  const CacheStats& cache = result.cache;
  Json results = {
      {"device", result.device},
      {"device_description", result.device_description},
      {"device_pages", result.device_pages},
      {"host_pages", result.host_pages},
      {"eviction", NameOf(result.eviction)},
      {"backup_policy", NameOf(setup.options.backup)},
      {"packed", setup.options.packed},
      {"concurrency", setup.options.concurrency},
      {"requests", result.engine.finished_requests},
      {"input_tokens", cache.input_tokens},
      {"output_tokens", result.engine.output_tokens},
      {"steps", result.engine.steps},
      {"seconds", Real(result.seconds)},
      {"hit_ratio", Real(static_cast<double>(result.hit_tokens()) / cache.input_tokens)},
      {"device_hit_tokens", cache.device.hit_tokens},
      {"host_hit_tokens", cache.host.hit_tokens},
      {"storage_hit_tokens", cache.storage.hit_tokens},
      {"device_evictions", cache.device.evictions},
      {"host_evictions", cache.host.evictions},
      {"dropped_backups", cache.dropped_backups},
      {"backup_waits", cache.backup_waits},
      {"stored_pages", cache.storage.stored_pages},
      {"dropped_stores", cache.storage.dropped_stores},
      {"failed_stores", cache.storage.failed_stores},
      {"fetched_pages", cache.storage.fetched_pages},
      {"failed_fetches", cache.storage.failed_fetches},
      {"verified_pages", result.verified_pages()},
      {"mismatched_pages", result.mismatched_pages()}};
  Json& groups = results["groups"] = GroupsJson(setup.model.geometry);
  for (size_t i = 0; i < groups.size(); ++i) {
    groups[i]["device_pages"] = result.group_pages[i].device;
    groups[i]["host_pages"] = result.group_pages[i].host;
    groups[i]["verified_pages"] = result.checks[i].verified_pages;
  }
  for (const LaneFigures& lane : FiguresOf(result)) results[lane.name] = LaneJson(lane);
  return JsonReport(setup, result, results);
}

std::string LinkTable(const ReplayResult& result) {
  const std::array<LaneFigures, 2> lanes = FiguresOf(result);
  std::string text;
  const auto row = [&](const char* label, const auto& cell) {
    absl::StrAppendFormat(&text, "%-22s%14s%14s\n", label, cell(lanes[0]), cell(lanes[1]));
  };
  const auto real = [](std::optional<double> value, int digits, const char* unit) {
    return value ? absl::StrFormat("%.*f%s", digits, *value, unit) : "-";
  };
  row("Transfers", [](const LaneFigures& lane) { return lane.name; });
  row("  count", [](const LaneFigures& lane) { return FormatCount(lane.stats.transfers); });
  row("  moved", [](const LaneFigures& lane) { return FormatBytes(lane.stats.bytes()); });
  row("    direct", [](const LaneFigures& lane) { return FormatBytes(lane.stats.direct_bytes); });
  row("    staged", [](const LaneFigures& lane) { return FormatBytes(lane.stats.staged_bytes); });
  row("    mapped", [](const LaneFigures& lane) { return FormatBytes(lane.stats.mapped_bytes); });
  row("  mean run",
      [&](const LaneFigures& lane) { return real(lane.stats.mean_run_pages, 1, " pages"); });
  row("  rate while busy", [&](const LaneFigures& lane) { return real(lane.Rate(), 1, " GB/s"); });
  if (result.ceiling) {
    row("  plain pinned copy",
        [&](const LaneFigures& lane) { return real(lane.ceiling, 1, " GB/s"); });
    row("  ratio", [&](const LaneFigures& lane) { return real(lane.OfCeiling(), 2, ""); });
  }
  return text;
}

std::string ReplaySummary(const Setup& setup, const ReplayResult& result) {
  const CacheStats& cache = result.cache;
  const auto pool = [&](int64_t pages) {
    return absl::StrCat(FormatCount(pages), " pages (",
                        FormatBytes(pages * setup.model.page_bytes()), ")");
  };
  std::string text = absl::StrFormat(
      "Traffic  %s: %s requests in %.1f s, %s input tokens a second\n"
      "Model    %s\n"
      "Device   %s (%s)\n"
      "Cache    device %s, host %s, %s eviction, %s\n\n",
      DescribeTraffic(result), FormatCount(result.engine.finished_requests), result.seconds,
      FormatCount(cache.input_tokens / result.seconds), DescribeModel(setup), result.device,
      result.device_description, pool(result.device_pages), pool(result.host_pages),
      NameOf(result.eviction), NameOf(setup.options.backup));

  const auto share = [&](const char* label, int64_t tokens) {
    absl::StrAppendFormat(&text, "%-22s%14s%13.2f%%\n", label, FormatCount(tokens),
                          100.0 * tokens / cache.input_tokens);
  };
  share("Input tokens", cache.input_tokens);
  share("  hits", result.hit_tokens());
  share("    on the device", cache.device.hit_tokens);
  share("    on the host", cache.host.hit_tokens);
  const bool has_store = !setup.options.stores.empty();
  if (has_store) share("    in storage", cache.storage.hit_tokens);
  share("  computed", cache.input_tokens - result.hit_tokens());
  absl::StrAppendFormat(&text, "%-22s%14s\n\n%s\n", "Output tokens",
                        FormatCount(result.engine.output_tokens), LinkTable(result));
  if (const StorageStats& storage = cache.storage; has_store) {
    absl::StrAppendFormat(&text,
                          "Stored %s pages (%s dropped, %s failed) and fetched %s (%s failed).\n",
                          FormatCount(storage.stored_pages), FormatCount(storage.dropped_stores),
                          FormatCount(storage.failed_stores), FormatCount(storage.fetched_pages),
                          FormatCount(storage.failed_fetches));
  }
  absl::StrAppendFormat(
      &text, "Checked every byte of %s reused pages: %s mismatched. Dropped backups: %s.\n",
      FormatCount(result.verified_pages()), FormatCount(result.mismatched_pages()),
      FormatCount(cache.dropped_backups));
  return text;
}

std::string SweepJson(const Setup& setup, const SweepResult& result) {
  const size_t sizes = result.host_pages.size();
  Json points = Json::array();
  for (const SweepResult::Curve& curve : result.curves) {
    for (size_t i = 0; i < sizes; ++i) {
      const Json hits = {{"hit_tokens", curve.hit_tokens[i]},
                         {"hit_ratio", Real(result.HitRatio(curve, i))}};
      if (curve.routing != Routing::kShared) {
        points[points.size() - sizes + i]
              [curve.routing == Routing::kSticky ? "sticky" : "round_robin"] = hits;
        continue;
      }
      points.push_back({{"eviction", NameOf(curve.policy)},
                        {"host_pages", result.host_pages[i]},
                        {"host_bytes", result.host_pages[i] * setup.model.page_bytes()},
                        {"group_pages", result.group_pages[i]}});
      points.back().update(hits);
    }
  }
  Json results = {{"requests", result.requests}, {"input_tokens", result.input_tokens}};
  if (result.replicas > 0) {
    results["replicas"] = result.replicas;
    results["conversations"] = result.conversations;
  }
  results["sweep"] = points;
  return JsonReport(setup, result, results);
}

std::string SweepTable(const Setup& setup, const SweepResult& result) {
  const bool routed = result.replicas > 0;
  const int width = routed ? 13 : 10;
  std::string text = absl::StrFormat(
      "Traffic  %s: %s requests%s, %s input tokens\nModel    %s\n\nHit ratio by host size",
      DescribeTraffic(result), FormatCount(result.requests),
      routed ? absl::StrCat(" in ", FormatCount(result.conversations), " conversations") : "",
      FormatCount(result.input_tokens), DescribeModel(setup));
  if (routed) {
    absl::StrAppendFormat(&text, ": one shared pool, or %d private ones of that size in all\n%24s",
                          result.replicas, "");
    for (const SweepResult::Curve& curve : result.curves) {
      absl::StrAppendFormat(&text, "%*s", width, NameOf(curve.policy));
    }
  }
  absl::StrAppendFormat(&text, "\n%12s%12s", "pages", "memory");
  for (const SweepResult::Curve& curve : result.curves) {
    absl::StrAppendFormat(&text, "%*s", width,
                          routed ? NameOf(curve.routing) : NameOf(curve.policy));
  }
  for (size_t i = 0; i < result.host_pages.size(); ++i) {
    absl::StrAppendFormat(&text, "\n%12s%12s", FormatCount(result.host_pages[i]),
                          FormatBytes(result.host_pages[i] * setup.model.page_bytes()));
    for (const SweepResult::Curve& curve : result.curves) {
      absl::StrAppendFormat(&text, "%*.4f", width, result.HitRatio(curve, i));
    }
  }
  return text + "\n";
}

}  // namespace

std::string Report(const Setup& setup, const ReplayResult& result) {
  return setup.options.json ? ReplayJson(setup, result) : ReplaySummary(setup, result);
}

std::string Report(const Setup& setup, const SweepResult& result) {
  return setup.options.json ? SweepJson(setup, result) : SweepTable(setup, result);
}

std::string DescribeModel(const Setup& setup) {
  const Model& model = setup.model;
  const int64_t ranks = setup.options.ranks;
  std::string text = absl::StrCat(
      model.name, ranks > 1 ? absl::StrCat(", one of ", ranks, " ranks") : "", ": ",
      model.geometry.layers(), " layers, ", DTypeName(model.geometry.groups()[0].geometry.dtype()),
      ", pages of ", model.geometry.page_size(), " tokens (", FormatBytes(model.page_bytes()), ")");
  if (model.window_tokens() > 0) {
    absl::StrAppend(&text, ", ",
                    FormatBytes(model.window_bytes_per_token() * model.geometry.page_size()),
                    " of that in windows of ", FormatCount(model.window_tokens()));
  }
  if (model.state_bytes() > 0) {
    absl::StrAppend(&text, ", states of ", FormatBytes(model.state_bytes()));
  }
  return text;
}

}  // namespace kvtier::tools::replay
