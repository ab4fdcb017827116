#include <iostream>
#include <string>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "storage/redis_server.h"
#include "stress/stress.h"

ABSL_FLAG(absl::Duration, time, absl::Minutes(10), "how long to run, such as 30s or 3m");
ABSL_FLAG(std::string, device, "auto", "cpu, cuda:N, or auto for a GPU if there is one");
ABSL_FLAG(uint64_t, seed, 1, "fixes the caches and the calls, but not how threads interleave");
ABSL_FLAG(int, users, 3, "threads that call each of the four caches, from 1 to 16");

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "runs caches with every tier under random calls and faults, and checks bytes, pages and "
      "memory");
  absl::SetFlagsUsageConfig(
      {.contains_help_flags = [](absl::string_view file) { return file == __FILE__; },
       .normalize_filename = [](absl::string_view file) { return std::string(file); }});
  const bool has_operands = absl::ParseCommandLine(argc, argv).size() > 1;
  const std::string why_no_valkey = kvtier::test::WhyNoValkey();
  const kvtier::test::StressOptions options = {.time = absl::GetFlag(FLAGS_time),
                                               .seed = absl::GetFlag(FLAGS_seed),
                                               .users = absl::GetFlag(FLAGS_users),
                                               .valkey = why_no_valkey.empty()};
  if (has_operands || options.users < 1 || options.users > 16 ||
      options.time < absl::ZeroDuration()) {
    std::cerr << "usage: kvtier-stress [--time=10m] [--device=auto] [--seed=N] [--users=1..16]\n";
    return 2;
  }
  const absl::StatusOr<kvtier::Device> device = kvtier::Device::Open(absl::GetFlag(FLAGS_device));
  if (!device.ok()) {
    std::cerr << device.status().message() << "\n";
    return 2;
  }

  std::cout << "Running on " << device->name() << " for " << options.time << " with seed "
            << options.seed << std::endl;
  if (!options.valkey) std::cout << "Without Valkey: " << why_no_valkey << std::endl;
  const absl::Status status = kvtier::test::RunStress(*device, options, std::cout);
  std::cout << (status.ok() ? "PASSED" : "FAILED: ") << status.message() << std::endl;
  return status.ok() ? 0 : 1;
}
