#include <getopt.h>

#include <iostream>
#include <string>

#include "absl/strings/numbers.h"
#include "kvtier/units.h"
#include "storage/redis_server.h"
#include "stress/stress.h"

namespace kvtier::test {
namespace {

constexpr char kUsage[] = R"(usage: kvtier-stress [FLAG...]
Runs caches with every tier under random calls and faults, and checks bytes, pages and memory.
  --time=10m     how long to run, such as 30s, 1h30m or 2d
  --device=auto  cpu, cuda:N, or auto for a GPU if there is one
  --seed=1       fixes the caches and the calls, but not how threads interleave
  --users=3      threads that call each of the four caches, from 1 to 16
)";

constexpr option kFlags[] = {
    {"time", required_argument, nullptr, 't'}, {"device", required_argument, nullptr, 'd'},
    {"seed", required_argument, nullptr, 's'}, {"users", required_argument, nullptr, 'u'},
    {"help", no_argument, nullptr, 'h'},       {}};

bool TakeFlag(int flag, const char* value, StressOptions& options, std::string& device) {
  switch (flag) {
    case 't': {
      const absl::StatusOr<absl::Duration> time = ParseDuration(value);
      if (!time.ok()) std::cerr << value << " is " << time.status().message() << "\n";
      options.time = time.value_or(options.time);
      return time.ok();
    }
    case 'd':
      device = value;
      return true;
    case 's':
      return absl::SimpleAtoi(value, &options.seed);
    case 'u':
      return absl::SimpleAtoi(value, &options.users) && options.users >= 1 && options.users <= 16;
    default:
      return false;
  }
}

int Main(int argc, char** argv) {
  const std::string why_no_valkey = WhyNoValkey();
  StressOptions options = {.time = absl::Minutes(10), .valkey = why_no_valkey.empty()};
  std::string device_name = "auto";
  for (int flag = 0, i = 0; (flag = getopt_long(argc, argv, "", kFlags, &i)) != -1;) {
    if (flag == 'h') {
      std::cout << kUsage;
      return 0;
    }
    if (TakeFlag(flag, optarg, options, device_name)) continue;
    if (flag != '?') std::cerr << "--" << kFlags[i].name << " cannot be " << optarg << "\n";
    std::cerr << kUsage;
    return 2;
  }
  if (optind < argc) {
    std::cerr << argv[optind] << " is no flag\n" << kUsage;
    return 2;
  }
  const absl::StatusOr<Device> device = Device::Open(device_name);
  if (!device.ok()) {
    std::cerr << device.status().message() << "\n";
    return 2;
  }

  std::cout << "Running on " << device->name() << " for " << options.time << " with seed "
            << options.seed << std::endl;
  if (!options.valkey) std::cout << "Without Valkey: " << why_no_valkey << std::endl;
  const absl::Status status = RunStress(*device, options, std::cout);
  std::cout << (status.ok() ? "PASSED" : "FAILED: ") << status.message() << std::endl;
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace kvtier::test

int main(int argc, char** argv) { return kvtier::test::Main(argc, argv); }
