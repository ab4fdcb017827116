#include "doctor/command.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/errors.h"
#include "common/json_line.h"
#include "common/output.h"
#include "doctor/checks.h"

namespace kvtier::tools::doctor {
namespace {

constexpr const char* kLevelNames[] = {"ok", "note", "warning"};
constexpr size_t kAdviceWidth = 72;

std::string AsJson(const Findings& findings) {
  using Json = nlohmann::ordered_json;
  Json all;
  for (const Finding& finding : findings) {
    Json& json = all[finding.check];
    json = {{"level", kLevelNames[finding.level]}, {"found", finding.found}};
    if (!finding.advice.empty()) json["advice"] = finding.advice;
    for (const auto& [key, value] : finding.figures) {
      const bool is_whole = value == std::floor(value) && std::abs(value) < 0x1p63;
      json[key] = is_whole ? Json(static_cast<int64_t>(value)) : Json(value);
    }
  }
  return JsonLine(all) + "\n";
}

std::string AsText(const Findings& findings) {
  std::string text;
  const auto row = [&](const char* level, const std::string& check, const std::string& rest) {
    absl::StrAppendFormat(&text, "%-9s%-19s%s\n", level, check, rest);
  };
  for (const Finding& finding : findings) {
    row(kLevelNames[finding.level], absl::StrReplaceAll(finding.check, {{"_", " "}}),
        finding.found);
    std::string line;
    for (const absl::string_view word : absl::StrSplit(finding.advice, ' ', absl::SkipEmpty())) {
      if (line.size() + word.size() >= kAdviceWidth) row("", "", std::exchange(line, ""));
      absl::StrAppend(&line, line.empty() ? "  " : " ", word);
    }
    if (!line.empty()) row("", "", line);
  }
  return text;
}

absl::StatusOr<ExitStatus> RunCommand(Flags& flags) {
  std::string root;
  flags.AddText("--root", "DIR", root,
                "Read /proc and /sys under DIR, such as the host's in a container");
  flags.SetFooter(
      "A note is a limit that may be meant. A warning costs speed, or keeps something from "
      "working.\n"
      "A GPU's link is the median of seven pinned copies of 256 MiB each way, and gets a warning\n"
      "below half of PCIe's signalling rate. In the JSON each check is a key, with level, found,\n"
      "any advice, and its figures.\n"
      "Exit status: 0 no warning, 1 a warning, 2 bad input, 3 any other failure.");
  ASSIGN_OR_RETURN(const bool proceed, flags.Parse());
  if (!proceed) return kSuccess;
  const SystemFiles files(root);
  if (!root.empty() && files.List("/proc").empty()) {
    return BadInput("--root: ", root, "/proc is missing, empty or unreadable");
  }

  Findings findings;
  for (const Findings& part : {CheckGpus(files), CheckMemory(files), CheckBuild()}) {
    findings.insert(findings.end(), part.begin(), part.end());
  }
  RETURN_IF_ERROR(Print(flags.json() ? AsJson(findings) : AsText(findings)));
  return std::ranges::count(findings, Finding::kWarning, &Finding::level) > 0 ? kCheckFailed
                                                                              : kSuccess;
}

}  // namespace

constexpr Subcommand kCommand = {
    "doctor", "Check this machine and this build, and say what to change", RunCommand};

}  // namespace kvtier::tools::doctor
