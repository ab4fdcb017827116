#include "host_pool/pinning.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>
#include <utility>

#include "core/host_memory.h"
#include "core/mutex.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// A driver that refuses this much at once is taken to be out of memory, not limited in size.
constexpr int64_t kSmallestRetry = 64 * kMiB;

// The library's own registrations, by their start. Its lock also spans the driver's calls, so that
// a registration is never seen without its owner.
struct Registry {
  struct Entry {
    std::shared_ptr<Backend> backend;
    AddressRange range;
    int users = 0;
  };
  // A CUDA registration serves every GPU, so the key tells only GPUs and the CPU apart.
  using Entries = std::map<std::pair<const Backend*, const std::byte*>, Entry>;

  Mutex mutex;
  Entries entries ABSL_GUARDED_BY(mutex);
};

Registry& GetRegistry() {
  static auto* registry = new Registry;
  return *registry;
}

auto KeyOf(const Backend& backend, const std::byte* begin) {
  return std::pair(backend.info().cuda_ordinal >= 0 ? nullptr : &backend, begin);
}

std::optional<AddressRange> FindOurs(const Registry& registry, const Backend& backend,
                                     const std::byte* address)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(registry.mutex) {
  const Registry::Entries& entries = registry.entries;
  const auto key = KeyOf(backend, address);
  const auto after = entries.upper_bound(key);
  if (after == entries.begin()) return std::nullopt;
  const auto& [found, entry] = *std::prev(after);
  if (found.first != key.first || entry.range.end <= address) return std::nullopt;
  return entry.range;
}

// Dropping the result takes the lock.
std::shared_ptr<void> Share(Registry& registry, Registry::Entries::iterator entry)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(registry.mutex) {
  ++entry->second.users;
  return {&entry->second, [&registry, entry](void*) {
            const MutexLock lock(registry.mutex);
            if (--entry->second.users > 0) return;
            entry->second.backend->Unregister(entry->second.range);
            registry.entries.erase(entry);
          }};
}

// Sorted, with ranges that touch or overlap joined.
std::vector<AddressRange> Merged(std::vector<AddressRange> ranges) {
  std::sort(ranges.begin(), ranges.end(),
            [](const AddressRange& a, const AddressRange& b) { return a.begin < b.begin; });
  std::vector<AddressRange> merged;
  for (const AddressRange& range : ranges) {
    if (!merged.empty() && range.begin <= merged.back().end) {
      merged.back().end = std::max(merged.back().end, range.end);
    } else {
      merged.push_back(range);
    }
  }
  return merged;
}

// The longest piece of at most `limit` bytes from the start of `rest`.
AddressRange NextPiece(AddressRange rest, int64_t page_stride, int64_t limit) {
  if (rest.end - rest.begin <= limit) return rest;
  const int64_t whole_pages = std::lcm(page_stride, kSystemPage);
  const int64_t unit = whole_pages <= limit ? whole_pages : kSystemPage;
  return {rest.begin, rest.begin + std::max(limit / unit * unit, kSystemPage)};
}

// The start of the first registration that `range` reaches into, or else the range's end.
std::byte* FirstRegistered(Backend& backend, AddressRange range) {
  for (std::byte* at = range.begin; at < range.end; at += kSystemPage) {
    const auto found = backend.FindRegistration(std::min(at + kSystemPage, range.end) - 1);
    if (found) return std::max(found->begin, range.begin);
  }
  return range.end;
}

// Registers a piece at the start of `rest`. Lowers `limit` to what the driver accepts.
absl::StatusOr<AddressRange> RegisterPiece(Backend& backend, AddressRange rest, int64_t page_stride,
                                           int64_t& limit) {
  while (true) {
    const AddressRange piece = NextPiece(rest, page_stride, limit);
    const int64_t bytes = piece.end - piece.begin;
    const absl::Status status = backend.Register(piece);
    if (status.ok()) return piece;
    std::byte* const taken =
        absl::IsAlreadyExists(status) ? FirstRegistered(backend, piece) : piece.end;
    if (taken > piece.begin && taken < piece.end) {
      rest.end = taken;
    } else if (bytes > kSmallestRetry) {
      limit = std::max(bytes / 2, kSmallestRetry);
    } else {
      return absl::Status(status.code(), absl::StrCat("cannot pin ", bytes,
                                                      " bytes of host memory: ", status.message()));
    }
  }
}

}  // namespace

absl::StatusOr<Pinning> Pin(Backend& backend, std::vector<AddressRange> ranges, int64_t page_stride,
                            int64_t max_piece_bytes) {
  Registry& registry = GetRegistry();
  Pinning pinning;  // before the lock, which its registrations take when a failure drops them
  const MutexLock lock(registry.mutex);
  for (AddressRange rest : Merged(std::move(ranges))) {
    while (rest.begin < rest.end) {
      std::optional<AddressRange> piece = FindOurs(registry, backend, rest.begin);
      if (!piece) piece = backend.FindRegistration(rest.begin);
      if (!piece) {
        KVTIER_ASSIGN_OR_RETURN(piece, RegisterPiece(backend, rest, page_stride, max_piece_bytes));
        registry.entries[KeyOf(backend, piece->begin)] = {backend.shared_from_this(), *piece};
      }
      const auto ours = registry.entries.find(KeyOf(backend, piece->begin));
      if (ours != registry.entries.end()) pinning.registrations.push_back(Share(registry, ours));
      if (!backend.KernelsReach(rest.begin)) {
        return InvalidArgument("the host memory is pinned, but not mapped for ",
                               backend.info().name);
      }
      if (pinning.ends.empty() || pinning.ends.back() != piece->end)
        pinning.ends.push_back(piece->end);
      rest.begin = piece->end;
    }
  }
  return pinning;
}

}  // namespace kvtier::internal
