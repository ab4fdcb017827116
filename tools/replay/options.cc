#include "replay/options.h"

#include <CLI/CLI.hpp>

#include <cstdio>
#include <filesystem>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "replay/errors.h"
#include "replay/model_shape.h"

namespace kvtier::replay {
namespace {

constexpr int64_t kMaxCount = int64_t{1} << 50;
constexpr size_t kMaxSweepSizes = 64;

absl::StatusOr<int64_t> ParseCount(absl::string_view text, int64_t low, int64_t high) {
  const std::optional<int64_t> count = ParseWhole(text);
  if (count && *count >= low && *count <= high) return *count;
  return BadInput(Excerpt(text), " is not a whole number from ", low, " to ", high);
}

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

absl::StatusOr<std::string> ParseText(const std::string& text) {
  if (text.empty()) return BadInput("the value is empty");
  return text;
}

// Declares flags whose values our own parsers read, and keeps the first error.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  const absl::Status& status() const { return status_; }

  template <typename Value, typename Parser>
  CLI::Option* Add(const std::string& flag, const char* type, Value& value, Parser parse,
                   const std::string& help) {
    return Declare(flag, type, help, [&value, parse](const std::string& text) {
      const auto parsed = parse(text);
      if (parsed.ok()) value = *parsed;
      return parsed.status();
    });
  }

  template <typename Value>
  CLI::Option* Count(const std::string& flag, Value& value, int64_t high, const std::string& help) {
    const auto parse = [high](const std::string& text) { return ParseCount(text, 1, high); };
    return Add(flag, "N", value, parse, help);
  }

  void Pool(const std::string& tier, PoolSize& size, const std::string& help) {
    CLI::Option* pages = Count("--" + tier + "-pages", size.pages, kMaxCount, help);
    // Two words, for a size such as 8 GB without quotes.
    Add("--" + tier + "-size", "SIZE", size.bytes, ParsePoolBytes,
        "The same as a size, such as 8GiB, 8 GB or 8g")
        ->allow_extra_args()
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
        ->excludes(pages);
  }

 private:
  CLI::Option* Declare(const std::string& flag, const char* type, const std::string& help,
                       const std::function<absl::Status(const std::string&)>& parse) {
    const auto callback = [this, flag, parse](const CLI::results_t& words) {
      status_.Update(At(flag, parse(absl::StrJoin(words, " "))));
      return true;
    };
    return app_.add_option(flag, CLI::callback_t(callback), help)->type_name(type)->take_last();
  }

  CLI::App& app_;
  absl::Status status_;
};

void DeclareFlags(CLI::App& app, Flags& flags, Options& options) {
  app.option_defaults()->group("Traffic");
  flags.Add("--trace", "FILE", options.workload.trace, ParseText,
            "A trace in JSON Lines, or - for standard input (default: generated chats)");
  flags.Count("--trace-block", options.workload.block_tokens, kMaxTokens,
              "The tokens that one of the trace's hash ids stands for (default: 512)");
  flags.Count("--limit", options.workload.limit, kMaxCount,
              "Stop after N requests (default: the whole trace, or 1000 of the chats)");
  app.add_flag("--prompts-only", options.workload.prompts_only, "Leave out the decode steps");
  flags.Count("--concurrency", options.concurrency, 1 << 16,
              "Requests at a time; 1 also ends a request's transfers before the next (default: 8)");

  app.option_defaults()->group("Model");
  flags.Add(
      "--model", "NAME|FILE", options.model, ParseText,
      BuiltInModels() + ", or a Hugging Face config.json (default: tiny with a trace, else small)");
  flags.Count("--tp", options.ranks, 1 << 16, "Play one of N tensor-parallel ranks (default: 1)");
  flags.Count("--page-size", options.page_size, KvGeometry::kMaxPageSize,
              "Tokens in a page (default: 16)");

  app.option_defaults()->group("Cache");
  flags.Add("--device", "NAME", options.device, ParseText, "auto, cpu or cuda:N (default: auto)");
  flags.Pool("device", options.device_size,
             "Pages in the device pool (default: about 1 GiB at most)");
  flags.Pool("host", options.host_size, "Pages in the host pool (default: 4 times the device's)");
  const auto eviction = [](const std::string& text) {
    return ParsePolicy(text, {EvictionPolicy::kLru, EvictionPolicy::kLearned});
  };
  flags.Add("--eviction", "NAME", options.eviction, eviction,
            absl::StrCat("lru or learned (default: ", NameOf(KvCacheOptions().eviction),
                         "; a sweep runs both)"));
  const auto backup = [](const std::string& text) {
    return ParsePolicy(
        text, {BackupPolicy::kWriteThrough, BackupPolicy::kWriteBack, BackupPolicy::kSelective});
  };
  CLI::Option* backup_flag = flags.Add(
      "--backup", "NAME", options.backup, backup,
      absl::StrCat("write-through, write-back or selective (default: ", NameOf(options.backup),
                   ")"));
  CLI::Option* store =
      app.add_option("--store", options.stores,
                     "A storage tier: file:///DIR?size=20GiB or redis://HOST:PORT. Repeat it to "
                     "stack stores, nearest first")
          ->type_name("URL")
          ->allow_extra_args(false);
  CLI::Option* corrupt =
      flags.Add("--corrupt", "N:BYTE", options.corruption, ParseCorruption,
                "Test the check: flip that byte of the host pool once N requests have ended");

  app.option_defaults()->group("Output");
  app.add_flag("--json", options.json, "Print one JSON object in place of the summary");
  CLI::Option* timeline = flags.Add("--timeline", "FILE", options.timeline, ParseText,
                                    "Write a Chrome/Perfetto trace of compute, loads and backups");
  CLI::Option* sweep = flags.Add("--sweep", "SIZE,...", options.sweep, ParseSweep,
                                 "Move no bytes; print hit ratios for these host sizes, in pages "
                                 "or with units");
  sweep->allow_extra_args()->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  sweep->excludes(timeline)->excludes(corrupt)->excludes(backup_flag)->excludes(store);
  flags.Add("--plot", "FILE.svg", options.plot, ParseText, "Draw the sweep's curves")->needs(sweep);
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

absl::StatusOr<std::optional<Options>> ParseOptions(int argc, const char* const* argv) {
  CLI::App app(
      "Plays requests through kvtier's cache as a serving engine would, and checks every reused "
      "byte.",
      "kvtier-replay");
  app.footer("Exit status: 0 success, 1 wrong bytes, 2 bad input, 3 any other failure.");
  Options options;
  Flags flags(app);
  DeclareFlags(app, flags, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::fputs(app.help().c_str(), stdout);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return BadInput(error.what(), " (see --help)");
  }
  RETURN_IF_ERROR(flags.status());
  RETURN_IF_ERROR(CheckFiles(options));
  for (const char* flag : {"--device", "--device-pages", "--device-size", "--host-pages",
                           "--host-size", "--concurrency"}) {
    if (options.sweep.empty() || app.count(flag) == 0) continue;
    std::fprintf(stderr, "kvtier-replay: warning: --sweep ignores %s\n", flag);
  }
  if (options.model.empty()) options.model = options.workload.trace.empty() ? "small" : "tiny";
  return options;
}

const char* NameOf(EvictionPolicy policy) {
  return policy == EvictionPolicy::kLru ? "lru" : "learned";
}

const char* NameOf(BackupPolicy policy) {
  if (policy == BackupPolicy::kWriteThrough) return "write-through";
  return policy == BackupPolicy::kWriteBack ? "write-back" : "selective";
}

}  // namespace kvtier::replay
