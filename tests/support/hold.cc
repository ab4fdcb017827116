#include "support/hold.h"

#include <chrono>
#include <future>
#include <memory>
#include <utility>

#include "support/faulty_device.h"
#include "support/status_matchers.h"

namespace kvtier::test {

Hold::Hold(const Device& device, Stream stream, absl::Duration timeout) {
  const auto deadline = std::chrono::steady_clock::now() + absl::ToChronoNanoseconds(timeout);
  if (device.is_cuda()) {
    const auto gate = std::make_shared<std::promise<void>>();
    Must(device.Enqueue(
        stream, [open = gate->get_future().share(), deadline] { open.wait_until(deadline); }));
    release_ = [gate] { gate->set_value(); };
    return;
  }
  const auto gate = std::make_shared<internal::Scheduler::Mark>();
  Must(SchedulerOf(device).Wait(stream, gate, deadline));
  release_ = [device, gate] { SchedulerOf(device).Reach(*gate); };
}

void Hold::Release() {
  if (release_) std::exchange(release_, nullptr)();
}

}  // namespace kvtier::test
