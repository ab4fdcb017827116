#include "transfer/dma.h"

#include <algorithm>
#include <utility>

#include "runtime/backend.h"

namespace kvtier::internal {
namespace {

DmaCopy Rows(DmaCopy copy, int64_t first, int64_t count) {
  copy.device += first * copy.device_pitch;
  copy.host += first * copy.host_pitch;
  copy.rows = count;
  return copy;
}

bool PitchesFit(const DmaCopy& copy) {
  return std::min(copy.device_pitch, copy.host_pitch) >= copy.width &&
         std::max(copy.device_pitch, copy.host_pitch) <= kMaxCopyPitch;
}

bool Join(DmaCopy& last, const DmaCopy& row) {
  if (row.width != last.width) return false;
  DmaCopy joined = last;
  if (last.rows == 1) {
    joined.device_pitch = static_cast<int64_t>(row.device - last.device);
    joined.host_pitch = static_cast<int64_t>(row.host - last.host);
    if (!PitchesFit(joined)) return false;
  }
  const DmaCopy next = Rows(joined, joined.rows, 1);
  if (next.device != row.device || next.host != row.host) return false;
  ++joined.rows;
  last = joined;
  return true;
}

}  // namespace

void AppendCopy(DmaCopy copy, bool may_join, std::vector<DmaCopy>& copies) {
  if (copy.device_pitch == copy.width && copy.host_pitch == copy.width) {
    copy.width *= std::exchange(copy.rows, 1);
  }
  if (copy.rows > 1 && !PitchesFit(copy)) {
    for (int64_t row = 0; row < copy.rows; ++row) copies.push_back(Rows(copy, row, 1));
  } else if (!may_join || copy.rows > 1 || copies.empty() || !Join(copies.back(), copy)) {
    copies.push_back(copy);
  }
}

void SplitAtRegistrations(absl::Span<const uint64_t> ends, std::vector<DmaCopy>& copies) {
  if (ends.size() <= 1) return;
  const auto room_at = [&](uint64_t host) -> int64_t {
    return *std::upper_bound(ends.begin(), ends.end(), host) - host;
  };
  for (DmaCopy rest : std::exchange(copies, {})) {
    while (rest.rows > 0) {
      const int64_t room = room_at(rest.host);
      int64_t rows = 1;
      if (room >= rest.width) {
        if (rest.rows > 1) rows = std::min(rest.rows, (room - rest.width) / rest.host_pitch + 1);
        copies.push_back(Rows(rest, 0, rows));
      } else {
        for (int64_t done = 0; done < rest.width; done += copies.back().width) {
          copies.push_back({rest.device + done, rest.host + done,
                            std::min(rest.width - done, room_at(rest.host + done))});
        }
      }
      rest = Rows(rest, rows, rest.rows - rows);
    }
  }
}

}  // namespace kvtier::internal
