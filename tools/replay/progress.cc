#include "replay/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/quantity.h"

namespace kvtier::tools::replay {
namespace {

constexpr char kEraseLine[] = "\r\033[K";
constexpr int kBarWidth = 30;

}  // namespace

Progress::Progress()
    : on_terminal_(isatty(STDERR_FILENO) == 1), start_(absl::Now()), next_draw_(start_) {}

Progress::~Progress() {
  if (on_terminal_) std::fputs(kEraseLine, stderr);
}

void Progress::Update(double fraction, int64_t requests) {
  if (!on_terminal_) return;
  const absl::Time now = absl::Now();
  if (now < next_draw_) return;
  next_draw_ = now + absl::Milliseconds(100);

  std::string bar;
  if (fraction >= 0) {
    fraction = std::min(fraction, 1.0);
    bar = absl::StrFormat("[%-*s] %3.0f%%  ", kBarWidth,
                          std::string(static_cast<size_t>(fraction * kBarWidth), '#'),
                          100 * fraction);
  }
  absl::FPrintF(stderr, "%s%s%s requests, %.0f s", kEraseLine, bar, FormatCount(requests),
                absl::ToDoubleSeconds(now - start_));
}

}  // namespace kvtier::tools::replay
