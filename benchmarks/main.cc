// kvtier-bench: runs the registered cases, and prints each against its baseline and target.

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <cstdio>
#include <fstream>
#include <regex>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "harness.h"

namespace kvtier::bench {
namespace {

struct Options {
  std::string filter;
  std::string json_path;
  std::string device = "auto";
  bool list = false;
};

struct Tally {
  int met = 0;
  int missed = 0;
  int skipped = 0;
  int failed = 0;
};

std::vector<Case> SelectCases(const std::string& filter) {
  std::regex pattern;
  try {
    pattern.assign(filter);
  } catch (const std::regex_error& error) {
    throw std::runtime_error("--filter '" + filter + "' is no regular expression: " + error.what());
  }
  std::vector<Case> selected;
  for (const Case& candidate : RegisteredSuite().cases) {
    if (std::regex_search(candidate.name, pattern)) selected.push_back(candidate);
  }
  if (selected.empty()) throw std::runtime_error("no case matches --filter '" + filter + "'");
  return selected;
}

void PrintRow(const std::string& name, const std::string& rest) {
  absl::PrintF("%-36s %s\n", name, rest);
  std::fflush(stdout);
}

constexpr char kColumns[] = "%10s %10s %-7s %8s  %-13s %s";

std::string Figure(double number) {
  return absl::StrFormat("%.*f", number >= 1000 ? 0 : number >= 1 ? 2 : 4, number);
}

std::string Columns(const Result& result, const Target& target) {
  std::string verdict = target.MetBy(result) ? "met" : "MISSED";
  if (target.kind == Target::Kind::kNone) verdict = "-";
  if (!result.note.empty()) verdict += " (" + result.note + ")";
  const bool compared = result.baseline != 0;
  return absl::StrFormat(kColumns, Figure(result.value), compared ? Figure(result.baseline) : "-",
                         result.unit,
                         compared ? absl::StrFormat("%.3f", result.value / result.baseline) : "-",
                         target.ToString(), verdict);
}

std::string JsonLine(const std::string& name, const Result& result) {
  nlohmann::ordered_json line = {{"case", name},
                                 {"value", result.value},
                                 {"baseline", nullptr},
                                 {"unit", result.unit},
                                 {"ratio", nullptr}};
  if (result.baseline != 0) {
    line["baseline"] = result.baseline;
    line["ratio"] = result.value / result.baseline;
  }
  return line.dump();
}

Tally RunCases(const std::vector<Case>& cases, Context& context, std::ofstream& json) {
  Tally tally;
  int without_gpu = 0;
  for (const Case& current : cases) {
    if (current.needs == Needs::kGpu && !context.device().is_cuda()) {
      ++without_gpu;
      continue;
    }
    try {
      const Result result = current.run(context);
      PrintRow(current.name, Columns(result, current.target));
      if (json.is_open()) json << JsonLine(current.name, result) << '\n' << std::flush;
      if (current.target.kind == Target::Kind::kNone) continue;
      ++(current.target.MetBy(result) ? tally.met : tally.missed);
    } catch (const Skip& reason) {
      PrintRow(current.name, std::string("skipped: ") + reason.what());
      ++tally.skipped;
    } catch (const std::exception& error) {
      PrintRow(current.name, std::string("FAILED: ") + error.what());
      ++tally.failed;
    }
  }
  if (without_gpu > 0) absl::PrintF("Skipped %d cases that need a GPU.\n", without_gpu);
  tally.skipped += without_gpu;
  return tally;
}

int Run(const Options& options) {
  const std::vector<Case> cases = SelectCases(options.filter);
  if (options.list) {
    for (const Case& listed : cases) PrintRow(listed.name, listed.target.ToString());
    return 0;
  }
  Context context(Must(Device::Open(options.device)));
  std::ofstream json;
  if (!options.json_path.empty()) json.open(options.json_path);
  const auto check_json = [&] {
    if (json.fail()) throw std::runtime_error("cannot write to " + options.json_path);
  };
  check_json();

  absl::PrintF("Device: %s (%s)\n", context.device().name(), context.device().description());
  PrintRow("case", absl::StrFormat(kColumns, "value", "baseline", "unit", "ratio", "target", ""));
  const Tally tally = RunCases(cases, context, json);
  absl::PrintF("%d met, %d missed, %d skipped, %d failed\n", tally.met, tally.missed, tally.skipped,
               tally.failed);
  check_json();
  return tally.failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace kvtier::bench

int main(int argc, char** argv) try {
  kvtier::bench::Options options;
  CLI::App app("Measures kvtier against plain baselines. Exits with 1 if a case fails to run.");
  app.add_option("--filter", options.filter, "Run the cases whose name holds a match")
      ->type_name("REGEX");
  app.add_option("--json", options.json_path, "Also write one line of JSON for each case")
      ->type_name("FILE");
  app.add_option("--device", options.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  app.add_flag("--list", options.list, "Print the cases and their targets, and run nothing");
  CLI11_PARSE(app, argc, argv);
  return kvtier::bench::Run(options);
} catch (const std::exception& error) {
  std::fprintf(stderr, "kvtier-bench: %s\n", error.what());
  return 2;
}
