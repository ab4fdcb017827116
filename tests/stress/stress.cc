#include "stress/stress.h"

#include <future>
#include <iostream>
#include <list>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "core/status.h"
#include "kvtier/log.h"
#include "storage/redis_server.h"
#include "stress/footprint.h"
#include "stress/machine.h"

namespace kvtier::test {
namespace {

// Makes pages of 3 tokens large enough for direct I/O, with a partial block at their end.
constexpr int kWideRowWords = 550;
constexpr absl::Duration kLongestRound = absl::Minutes(5);
constexpr absl::Duration kReportInterval = absl::Seconds(30);

// Three caches last for the whole run, so that what they accumulate shows. A fourth is created with
// new options in each round, on the disk that the last one left.
class Stress {
 public:
  Stress(const Device& device, const StressOptions& options)
      : options_(options), faulty_(device), random_(options.seed), fault_dice_(~options.seed) {
    faulty_.SetHook(SometimesFail);
    if (options.valkey) {
      server_.emplace(
          std::vector<std::string>{"--maxmemory", "8mb", "--maxmemory-policy", "allkeys-lru"});
    }
    AddMachine({.host_pages = 24, .page_size = 3, .eviction = EvictionPolicy::kLearned});
    AddMachine({.host_pages = 6, .page_size = 3, .backup = BackupPolicy::kWriteBack});
    AddMachine({.host_pages = 12, .page_size = 3, .row_words = kWideRowWords});
  }

  absl::Status Run(std::ostream& progress) {
    const absl::Time start = absl::Now();
    absl::Time next_report = start + kReportInterval;
    for (bool last = false; !last;) {
      if (const absl::Status status = RunRound(); !status.ok()) {
        return {status.code(), absl::StrCat("in round ", rounds_ + 1, ", ", status.message())};
      }
      footprint_.Sample();
      const absl::Time now = absl::Now();
      last = ++rounds_ >= Footprint::kMinSamples && now - start >= options_.time;
      if (!last && now < next_report) continue;
      next_report += kReportInterval;
      progress << absl::Trunc(now - start, absl::Seconds(1)) << ": " << rounds_ << " rounds, "
               << tally_.calls << " turns; " << footprint_.ToString() << std::endl;
    }
    absl::Status status = footprint_.Check();
    status.Update(CheckCoverage(progress));
    return status;
  }

 private:
  int Below(int bound) { return random_() % bound; }

  // `spec.host_pages` is for each user.
  void AddMachine(CacheSpec spec) {
    spec.device_pages = int64_t{10} * options_.users;
    spec.host_pages *= options_.users;
    spec.max_events = 16;
    machines_.emplace_back(
        faulty_.device(),
        MachineSpec{.cache = spec,
                    .directory = directory_ / std::to_string(machines_.size()),
                    .valkey_url = server_ ? server_->url() + "?timeout=300ms&connections=2" : "",
                    .seed = random_(),
                    .on_fetch = options_.on_fetch},
        tally_);
  }

  // Half of the caches have one full group.
  std::vector<GroupSpec> RandomGroups() {
    if (Below(2) == 0) return {{}};
    std::vector<GroupSpec> groups = {{},
                                     {GroupKind::kWindow, 1 + Below(8)},
                                     {GroupKind::kChunked, 2 + Below(6)},
                                     {GroupKind::kRecurrent}};
    std::ranges::shuffle(groups, random_);
    groups.resize(1 + Below(4));
    return groups;
  }

  CacheSpec RandomSpec() {
    return {.host_pages = 3 + Below(24),
            .page_size = Below(4) == 0 ? 1 : 3,
            .row_words = Below(4) == 0 ? kWideRowWords : 1,
            .backup = kBackupPolicies[Below(std::size(kBackupPolicies))],
            .eviction = Below(2) == 0 ? EvictionPolicy::kLearned : EvictionPolicy::kLru,
            .storage = {.max_queued_pages = Below(2) == 0 ? 0 : 1 + Below(16),
                        .max_prefetch_pages = Below(4),
                        .timeout = Below(4) == 0 ? absl::Milliseconds(2) : absl::Seconds(10),
                        .fetch_threads = 1 + Below(4)},
            .groups = RandomGroups()};
  }

  absl::Status RunRound() {
    AddMachine(RandomSpec());
    KVTIER_RETURN_IF_ERROR(PlayUnderFaults());
    for (Machine& machine : machines_) {
      const bool closing = &machine == &machines_.back();
      if (options_.after_round) options_.after_round(machine.cache(), closing);
      KVTIER_RETURN_IF_ERROR(closing ? machine.Close() : machine.Empty());
    }
    machines_.pop_back();
    return absl::OkStatus();
  }

  absl::Status PlayUnderFaults() {
    std::vector<std::future<absl::Status>> users;
    for (Machine& machine : machines_) {
      for (int i = 0; i < options_.users; ++i) {
        users.push_back(
            std::async(std::launch::async, &Machine::Play, &machine, random_(), options_.turns));
      }
    }
    // The server is left alone in every other round, which gives it time to fill.
    const bool rough = server_ && rounds_ % 2 == 1;
    if (rough) Outage();
    const absl::Time give_up = absl::Now() + kLongestRound;
    absl::Status status;
    for (std::future<absl::Status>& user : users) {
      while (user.wait_for(RandomPause()) != std::future_status::ready) {
        for (const Machine& machine : machines_) machine.DamageDisk(fault_dice_);
        if (rough) DisturbServer();
        if (absl::Now() < give_up) continue;
        std::cerr << "round " << rounds_ + 1 << " hangs" << std::endl;
        std::abort();
      }
      status.Update(user.get());
    }
    return status;
  }

  std::chrono::milliseconds RandomPause() { return std::chrono::milliseconds(fault_dice_() % 200); }

  void Outage() {
    std::this_thread::sleep_for(RandomPause());
    server_->Kill();
    std::this_thread::sleep_for(RandomPause());
    server_->Restart();
    ++outages_;
  }

  void DisturbServer() {
    const int choice = fault_dice_() % 8;
    if (choice == 0) {
      Outage();
    } else if (choice == 1) {
      // Sometimes for longer than the stores' time-out.
      server_->Freeze();
      std::this_thread::sleep_for(2 * RandomPause());
      server_->Thaw();
    } else if (choice < 4) {
      server_->Cli({"EVAL",
                    "for i = 1, 8 do local key = redis.call('RANDOMKEY') "
                    "if key then redis.call('SETRANGE', key, ARGV[1], 'damage') end end",
                    "0", std::to_string(fault_dice_() % 240)});
    }
  }

  // A run that never got somewhere says nothing about it.
  absl::Status CheckCoverage(std::ostream& progress) const {
    std::vector<std::pair<std::string, int64_t>> counts = {
        {"tokens hit on the device", tally_.device_hits},
        {"tokens hit on the host", tally_.host_hits},
        {"tokens hit in storage", tally_.storage_hits},
        {"pages read from disk", tally_.disk_hits},
        {"faults of the device", tally_.device_faults},
        {"faults of a store", tally_.store_faults}};
    if (server_) {
      counts.emplace_back("pages read from Valkey", tally_.valkey_hits);
      counts.emplace_back("restarts of Valkey", outages_);
    }
    std::string absent;
    for (const auto& [what, count] : counts) {
      progress << count << " " << what << std::endl;
      if (count == 0) absl::StrAppend(&absent, absent.empty() ? "there were" : ",", " no ", what);
    }
    return absent.empty() ? absl::OkStatus() : absl::InternalError(absent);
  }

  const StressOptions& options_;
  const FaultyDevice faulty_;
  std::mt19937_64 random_;
  // Apart from `random_`, since how often it is thrown depends on timing.
  std::mt19937_64 fault_dice_;
  const TempDirectory directory_;
  std::optional<RedisServer> server_;
  Tally tally_;
  std::list<Machine> machines_;
  Footprint footprint_;
  int64_t rounds_ = 0;
  int64_t outages_ = 0;
};

}  // namespace

absl::Status RunStress(const Device& device, const StressOptions& options, std::ostream& progress) {
  // Every fault is logged.
  SetLogSink([](LogLevel, std::string_view) {});
  const absl::Cleanup restore = [] { SetLogSink(nullptr); };
  try {
    return Stress(device, options).Run(progress);
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace kvtier::test
