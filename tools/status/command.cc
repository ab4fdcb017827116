#include "status/command.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/errors.h"
#include "common/json_line.h"
#include "common/output.h"
#include "kvtier/host_cache_server.h"

namespace kvtier::tools::status {
namespace {

using Json = nlohmann::ordered_json;

Json AsJson(const ServedPoolStatus& pool) {
  Json estimate;
  if (pool.hit_ratio) {
    estimate = {{"with_half", pool.hit_ratio->with_half},
                {"as_it_is", pool.hit_ratio->as_it_is},
                {"with_twice", pool.hit_ratio->with_twice}};
  }
  return {{"page_bytes", pool.page_bytes},
          {"bytes", pool.bytes},
          {"engines", pool.engines},
          {"pages", pool.pages},
          {"free_pages", pool.free_pages},
          {"held_pages", pool.held_pages},
          {"leased_pages", pool.leased_pages},
          {"requested_pages", pool.requested_pages},
          {"memory_hits", pool.memory_hits},
          {"store_hits", pool.store_hits},
          {"evictions", pool.evictions},
          {"stored_pages", pool.stored_pages},
          {"fetched_pages", pool.fetched_pages},
          {"estimated_hit_ratio", estimate}};
}

std::string AsJson(const ServerStatus& status) {
  Json json = {{"bytes", status.bytes},
               {"spare_bytes", status.spare_bytes},
               {"pools", Json::array()},
               {"engines", Json::array()},
               {"stores", Json::array()}};
  for (const ServedPoolStatus& pool : status.pools) json["pools"].push_back(AsJson(pool));
  for (const EngineStatus& engine : status.engines) {
    json["engines"].push_back({{"attachment", engine.attachment},
                               {"processes", engine.processes},
                               {"held_pages", engine.held_pages}});
  }
  for (const StoreLevelStats& store : status.stores) {
    json["stores"].push_back({{"name", store.name},
                              {"failing", store.failing},
                              {"queued_pages", store.queued_pages},
                              {"unstored_pages", store.unstored_pages},
                              {"errors", store.errors},
                              {"last_error", store.last_error}});
  }
  return JsonLine(json) + "\n";
}

std::string Percent(double part) { return absl::StrFormat("%.1f%%", 100 * part); }

std::string AsText(const ServerStatus& status) {
  std::string text;
  const auto row = [&](const char* label, const auto&... parts) {
    absl::StrAppendFormat(&text, "%-12s%s\n", label, absl::StrCat(parts...));
  };
  row("Memory", FormatBytes(status.bytes), ", of which ", FormatBytes(status.spare_bytes),
      " is spare");
  if (status.pools.empty()) row("Pools", "none: the first engine makes one");
  for (const ServedPoolStatus& pool : status.pools) {
    row("Pool", FormatCount(pool.pages), " pages of ", FormatCount(pool.page_bytes), " bytes (",
        FormatBytes(pool.bytes), "), for ", pool.engines,
        pool.engines == 1 ? " engine" : " engines");
    row("  Use", FormatCount(pool.pages - pool.free_pages - pool.held_pages), " cached, ",
        FormatCount(pool.held_pages), " held (", FormatCount(pool.leased_pages), " by leases), ",
        FormatCount(pool.free_pages), " free");
    const double requested = std::max<int64_t>(pool.requested_pages, 1);
    row("  Hits", Percent(pool.memory_hits / requested), " in memory and ",
        Percent(pool.store_hits / requested), " in stores, of ", FormatCount(pool.requested_pages),
        " pages asked for");
    row("  Traffic", FormatCount(pool.evictions), " pages evicted, ",
        FormatCount(pool.stored_pages), " written to stores, ", FormatCount(pool.fetched_pages),
        " read from stores");
    if (const std::optional<HitRatioEstimate>& ratio = pool.hit_ratio) {
      row("  Estimate", Percent(ratio->with_half), " hits with half the memory, ",
          Percent(ratio->as_it_is), " as it is, ", Percent(ratio->with_twice), " with twice");
    } else {
      row("  Estimate", "none until an engine has served a request");
    }
  }
  for (const EngineStatus& engine : status.engines) {
    row("Engine", absl::Utf8SafeCHexEscape(engine.attachment), ": ",
        engine.processes.size() == 1 ? "process " : "processes ",
        absl::StrJoin(engine.processes, ", "), "; holds ", FormatCount(engine.held_pages),
        " pages");
  }
  for (const StoreLevelStats& store : status.stores) {
    row("Store", absl::Utf8SafeCHexEscape(store.name), ": ", store.failing ? "FAILING" : "ok", "; ",
        FormatCount(store.queued_pages), " pages queued, ", FormatCount(store.unstored_pages),
        " not stored, ", FormatCount(store.errors), " errors");
    if (store.errors > 0) row("  Last error", " ", absl::Utf8SafeCHexEscape(store.last_error));
  }
  return text;
}

absl::StatusOr<ExitStatus> Show(Flags& flags) {
  std::string socket;
  flags.AddText("--socket", "PATH", socket, "The server's socket").Required();
  flags.SetFooter("Exit status: 0 success, 2 bad input, 3 no server answers.");
  ASSIGN_OR_RETURN(const bool proceed, flags.Parse());
  if (!proceed) return kSuccess;
  ASSIGN_OR_RETURN(const ServerStatus status, GetServerStatus(socket));
  RETURN_IF_ERROR(Print(flags.json() ? AsJson(status) : AsText(status)));
  return kSuccess;
}

}  // namespace

constexpr Subcommand kCommand = {
    "status", "Show a server's pools, engines and stores, and if more memory would help", Show};

}  // namespace kvtier::tools::status
