#include "replay/options.h"

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/errors.h"
#include "common/output.h"
#include "replay/model.h"

namespace kvtier::tools::replay {
namespace {

constexpr int64_t kMaxCount = int64_t{1} << 50;
constexpr size_t kMaxSweepSizes = 64;
constexpr int64_t kMaxReplicas = 256;

template <typename Policy>
absl::StatusOr<Policy> ParsePolicy(const std::string& text, std::initializer_list<Policy> all) {
  std::vector<std::string> names;
  for (const Policy policy : all) {
    names.emplace_back(NameOf(policy));
    if (absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"_", "-"}}) == names.back())
      return policy;
  }
  return BadInput(Excerpt(text), " is not one of ", absl::StrJoin(names, ", "));
}

absl::StatusOr<DType> ParseDType(const std::string& text) {
  using enum DType;
  constexpr std::pair<const char*, DType> kNames[] = {
      {"bfloat16", kBFloat16},     {"float16", kFloat16}, {"half", kFloat16},
      {"float32", kFloat32},       {"fp8", kFloat8E4M3},  {"float8_e4m3fn", kFloat8E4M3},
      {"float8_e5m2", kFloat8E5M2}};
  for (const auto& [name, dtype] : kNames) {
    if (absl::EqualsIgnoreCase(text, name) || absl::EqualsIgnoreCase(text, DTypeName(dtype))) {
      return dtype;
    }
  }
  return BadInput(Excerpt(text), " is not one of bf16, fp16, fp32, fp8, fp8_e4m3, fp8_e5m2");
}

absl::StatusOr<std::vector<PoolSize>> ParseSweep(const std::string& text) {
  std::vector<PoolSize> sizes;
  for (const absl::string_view part : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    if (part.size() > 1 && part[0] == '0' && absl::ascii_isdigit(part[1])) {
      return BadInput(Excerpt(part), " follows a comma that looks like a thousands separator; ",
                      "commas separate sizes");
    }
    ASSIGN_OR_RETURN(sizes.emplace_back(), ParsePoolSize(part));
  }
  if (sizes.empty() || sizes.size() > kMaxSweepSizes) {
    return BadInput("there are ", sizes.size(), " sizes; give from 1 to ", kMaxSweepSizes);
  }
  return sizes;
}

absl::StatusOr<Corruption> ParseCorruption(const std::string& text) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
  Corruption corruption;
  ASSIGN_OR_RETURN(corruption.after_requests,
                   At("N of N:BYTE", ParseCount(parts.first, 1, kMaxCount)));
  ASSIGN_OR_RETURN(corruption.byte, At("BYTE of N:BYTE", ParseCount(parts.second, 0, kMaxCount)));
  return corruption;
}

void DeclarePool(Flags& flags, const std::string& tier, PoolSize& size, const std::string& help) {
  const Flag pages = flags.AddCount("--" + tier + "-pages", size.pages, kMaxCount, help);
  const Flag bytes = flags.Add("--" + tier + "-size", "SIZE", size.bytes, ParsePoolBytes,
                               "The same as a size, such as 8GiB, 8 GB or 8g");
  bytes.OfSeveralWords().Excludes(pages);
}

void DeclareFlags(Flags& flags, Options& options) {
  flags.SetGroup("Traffic");
  flags.AddText("--trace", "FILE", options.workload.trace,
                "A trace in JSON Lines, or - for standard input (default: generated chats)");
  flags.AddCount("--trace-block", options.workload.block_tokens, kMaxTokens,
                 "The tokens that one of the trace's hash ids stands for (default: 512)");
  const auto sessions = [](const std::string& text) {
    return ParsePolicy(text, {SessionForm::kTurns, SessionForm::kLabels});
  };
  flags.Add("--sessions", "FORM", options.workload.sessions, sessions,
            "Rows that share a session_id are turns, with only their new tokens, or labels on "
            "whole prompts (default: told from the trace)");
  flags.AddCount("--limit", options.workload.limit, kMaxCount,
                 "Stop after N requests (default: the whole trace, or 1000 of the chats)");
  flags.AddSwitch("--prompts-only", options.workload.prompts_only, "Leave out the decode steps");
  flags.AddCount(
      "--concurrency", options.concurrency, 1 << 16,
      "Requests at a time; 1 also ends a request's transfers before the next (default: 8)");

  flags.SetGroup("Model");
  flags.AddText("--model", "NAME|FILE", options.model,
                BuiltInModels() +
                    ", or a Hugging Face config.json, its folder or - (default: tiny with a trace, "
                    "else small)");
  flags.AddCount("--tp", options.ranks, 1 << 16,
                 "Play one of N tensor-parallel ranks (default: 1)");
  flags.AddCount("--page-size", options.page_size, KvGeometry::kMaxPageSize,
                 "Tokens in a page (default: 16)");
  flags.Add("--kv-dtype", "NAME", options.kv_dtype, ParseDType,
            "bf16, fp16, fp32, fp8, fp8_e4m3 or fp8_e5m2 (default: the config's)");
  flags.Add("--state-dtype", "NAME", options.state_dtype, ParseDType,
            "The same for recurrent state");

  flags.SetGroup("Cache");
  flags.AddText("--device", "NAME", options.device, "auto, cpu or cuda:N (default: auto)");
  DeclarePool(flags, "device", options.device_size,
              "Pages in the device pool (default: 262,144 tokens with a trace, else 16,384; about "
              "1 GiB at most)");
  DeclarePool(flags, "host", options.host_size,
              "Pages in the host pool (default: 4 times the device's)");
  flags.AddCount("--sequence-tokens", options.sequence_tokens, kMaxTokens,
                 "The length that memory is divided among layer groups for (default: the mean of "
                 "the first prompts)");
  const auto eviction = [](const std::string& text) {
    return ParsePolicy(text, {EvictionPolicy::kLru, EvictionPolicy::kLearned});
  };
  flags.Add("--eviction", "NAME", options.eviction, eviction,
            absl::StrCat("lru or learned (default: ", NameOf(KvCacheOptions().eviction),
                         "; a sweep runs both)"));
  const auto backup = [](const std::string& text) {
    return ParsePolicy(text, {BackupPolicy::kWriteThrough, BackupPolicy::kWriteBack,
                              BackupPolicy::kSelective, BackupPolicy::kExclusive});
  };
  const Flag backup_flag =
      flags.Add("--backup", "NAME", options.backup, backup,
                absl::StrCat("write-through, write-back, selective or exclusive (default: ",
                             NameOf(options.backup), ")"));
  flags.AddSwitch("--packed", options.packed,
                  "Keep bf16 pages packed on the host, so that fewer bytes cross the link");
  const Flag store =
      flags.AddList("--store", "URL", options.stores,
                    "A storage tier: file:///DIR?size=20GiB or redis://HOST:PORT. Repeat it to "
                    "stack stores, nearest first");
  const Flag corrupt =
      flags.Add("--corrupt", "N:BYTE", options.corruption, ParseCorruption,
                "Test the check: flip that byte of the host pool once N requests have ended");

  flags.SetGroup("Output");
  const Flag timeline =
      flags.AddText("--timeline", "FILE", options.timeline,
                    "Write a Chrome/Perfetto trace of compute, loads and backups");
  const Flag sweep = flags.Add("--sweep", "SIZE,...", options.sweep, ParseSweep,
                               "Move no bytes; print hit ratios for these host sizes, in pages "
                               "or with units");
  sweep.OfSeveralWords().Excludes(timeline).Excludes(corrupt).Excludes(backup_flag).Excludes(store);
  flags
      .AddCount("--replicas", options.replicas, kMaxReplicas,
                "Also split each size into N private pools, under round-robin and sticky routing")
      .Needs(sweep);
  flags.AddText("--plot", "FILE.svg", options.plot, "Draw the sweep's curves").Needs(sweep);
  flags.SetFooter(
      "Requests start in the trace's order, each once the device pool has room for all of it, so\n"
      "none is preempted. A stand-in model checks every reused byte. Without --trace, 96 users\n"
      "hold chats of up to 2,048 tokens over 4 system prompts, the same on every run. A request\n"
      "waits for all that the stores have, and the run ends without a flush. Sizes are one "
      "rank's.\n"
      "A sweep plays one request at a time, as a write-through cache whose device pool is the\n"
      "smaller one. tools/replay/FORMAT.md in the sources describes the traces and the JSON.\n"
      "Exit status: 0 success, 1 wrong bytes, 2 bad input, 3 any other failure, a store's too.");
}

absl::Status CheckFiles(const Options& options) {
  if (options.workload.trace == "-" && options.model == "-") {
    return BadInput("--trace and --model cannot both read standard input");
  }
  for (const std::string& output : {options.timeline, options.plot}) {
    for (const std::string& input : {options.workload.trace, options.model}) {
      if (std::error_code absent; std::filesystem::equivalent(output, input, absent)) {
        return BadInput(output, " is an input, and would be overwritten");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<Options>> ParseOptions(Flags& flags) {
  Options options;
  DeclareFlags(flags, options);
  ASSIGN_OR_RETURN(const bool proceed, flags.Parse());
  if (!proceed) return std::nullopt;
  options.json = flags.json();
  RETURN_IF_ERROR(CheckFiles(options));
  for (const char* flag : {"--device", "--device-pages", "--device-size", "--host-pages",
                           "--host-size", "--concurrency", "--packed"}) {
    if (options.sweep.empty() || !flags.Has(flag)) continue;
    Complain(absl::StrCat("warning: --sweep ignores ", flag));
  }
  if (options.workload.sessions && options.workload.trace.empty()) {
    return BadInput("--sessions needs --trace");
  }
  if (options.packed && options.corruption) {
    return BadInput("--corrupt counts unpacked bytes, and cannot be used with --packed");
  }
  if (options.model.empty()) options.model = options.workload.trace.empty() ? "small" : "tiny";
  return options;
}

const char* NameOf(EvictionPolicy policy) {
  return policy == EvictionPolicy::kLru ? "lru" : "learned";
}

const char* NameOf(SessionForm form) { return form == SessionForm::kTurns ? "turns" : "labels"; }

const char* NameOf(BackupPolicy policy) {
  if (policy == BackupPolicy::kWriteThrough) return "write-through";
  if (policy == BackupPolicy::kExclusive) return "exclusive";
  return policy == BackupPolicy::kWriteBack ? "write-back" : "selective";
}

}  // namespace kvtier::tools::replay
