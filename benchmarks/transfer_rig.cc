#include "transfer_rig.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"

namespace kvtier::bench {
namespace {

// Uploading the image from here instead of from its start makes every row differ from it.
constexpr int64_t kImageShift = 4096 + 8;

KvGeometry GeometryOf(const RigSpec& spec) {
  if (spec.shape == "mla")
    return Must(KvGeometry::Mla({.layers = 61, .page_size = spec.page_size}));
  const bool small = spec.shape == "8b";
  return Must(KvGeometry::Mha({.layers = small ? 32 : 80,
                               .kv_heads = small ? 8 : 1,
                               .head_dim = 128,
                               .page_size = spec.page_size}));
}

void InParallel(int64_t count, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  std::vector<std::jthread> threads(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int64_t i = 0; (i = next++) < count;) work(i);
    });
  }
}

std::vector<PageId> ShuffledPages(const Pool& pool, std::mt19937_64& random) {
  std::vector<PageId> pages(pool.pages());
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), random);
  return pages;
}

// Keeps a pool 90% full, freeing requests at random.
class Churn {
 public:
  Churn(const Pool& pool, Stream stream, std::mt19937_64& random)
      : pool_(pool), stream_(stream), random_(random) {
    for (int64_t churned = 0; churned < 10 * pool.pages();) {
      const int64_t tokens = std::uniform_int_distribution<int64_t>(512, 32768)(random);
      live_.push_back(Take(std::min(tokens / pool.geometry().page_size(), pool.pages() / 2)));
      churned += std::ssize(live_.back());
    }
  }

  std::vector<PageId> Take(int64_t count) {
    while (pool_.free_pages() - count < pool_.pages() / 10 && !live_.empty()) {
      std::swap(live_[random_() % live_.size()], live_.back());
      Must(pool_.Free(live_.back(), Event()));
      live_.pop_back();
    }
    return Must(pool_.Allocate(count, stream_));
  }

 private:
  const Pool& pool_;
  const Stream stream_;
  std::mt19937_64& random_;
  std::vector<std::vector<PageId>> live_;
};

}  // namespace

TransferRig::TransferRig(const Device& device, const RigSpec& spec)
    : device_pool_(Must(
          DevicePool::Create(device, GeometryOf(spec), {.bytes = spec.transfer_bytes + kGiB}))),
      host_pool_(
          Must(HostPool::Create(device_pool_, {.bytes = spec.host_bytes, .layout = spec.layout}))),
      engine_(Must(TransferEngine::Create(device_pool_, host_pool_))),
      stream_(Must(device.CreateStream())),
      device_span_(device_pool_.planes().back().At(device_pool_.pages()) -
                   device_pool_.planes().front().base),
      image_(Must(device.AllocatePinned(device_span_ + kImageShift))),
      read_back_(Must(device.AllocatePinned(device_span_))),
      plain_device_(Must(device.Allocate(2 * kGiB))) {
  constexpr int64_t kPiece = 16 * kMiB;
  InParallel((image_.size() + kPiece - 1) / kPiece, [&](int64_t i) {
    FillRandom(image_.data() + i * kPiece, std::min(kPiece, image_.size() - i * kPiece), i);
  });

  Must(device.Copy(plain_device_.data(), image_.data(), kGiB, stream_));
  Must(device.Copy(plain_device_.data() + kGiB, image_.data(), kGiB, stream_));

  std::mt19937_64 random(1);
  const int64_t count = spec.transfer_bytes / device_pool_.geometry().page_bytes();
  const std::vector<PageId> device_pages = ShuffledPages(device_pool_, random);
  Churn churn(host_pool_, stream_, random);
  runs_ = {{device_pages.begin(), device_pages.begin() + count}, churn.Take(count)};
  if (2 * count <= device_pool_.pages()) {
    other_runs_ = {{device_pages.end() - count, device_pages.end()}, churn.Take(count)};
  }
  shuffled_ = {runs_.device, ShuffledPages(host_pool_, random)};
  shuffled_.host.resize(count);
}

TransferRig& TransferRig::For(Context& context, const RigSpec& spec) {
  return context.Shared<TransferRig>(
      absl::StrCat("transfers/", spec.shape, "/", spec.page_size, "/", HostLayoutName(spec.layout),
                   "/", spec.transfer_bytes),
      context.device(), spec);
}

int64_t TransferRig::BytesOf(const PagePairs& pairs) const {
  return std::ssize(pairs.host) * device_pool_.geometry().page_bytes();
}

Transfer TransferRig::LoadLayerwise(const PagePairs& pairs,
                                    const std::function<void()>& compute) const {
  Transfer load = Must(engine_.Load(pairs.host, pairs.device, stream_));
  for (int layer = 0; layer < layers(); ++layer) {
    Must(load.WaitLayer(layer, stream_));
    if (compute) compute();
  }
  return load;
}

void TransferRig::PlainCopy(Direction direction, int64_t bytes, Stream stream) const {
  Must(direction == Direction::kLoad
           ? device().Copy(plain_device_.data(), image_.data(), bytes, stream)
           : device().Copy(read_back_.data(), plain_device_.data() + kGiB, bytes, stream));
}

double TransferRig::PlainCopySeconds(Direction direction, int64_t bytes) const {
  return Seconds([&] {
    PlainCopy(direction, bytes, stream_);
    Must(device().Synchronize(stream_));
  });
}

void TransferRig::ForEachRow(const HostPool& host_pool, const PagePairs& pairs,
                             const RowVisitor& visit) const {
  InParallel(std::ssize(pairs.host), [&](int64_t i) {
    for (size_t plane = 0; plane < host_pool.planes().size(); ++plane) {
      const PlaneView& view = device_pool_.planes()[plane];
      for (int token = 0; token < page_size(); ++token) {
        visit(host_pool.planes()[plane].At(pairs.host[i], token),
              view.At(pairs.device[i], token) - device_pool_.planes().front().base,
              view.token_stride);
      }
    }
  });
}

void TransferRig::Checked(const HostPool& host_pool, Direction direction, const PagePairs& pairs,
                          const std::function<void()>& measure) {
  const bool load = direction == Direction::kLoad;
  std::byte* on_device = device_pool_.planes().front().base;
  Must(device().Copy(on_device, image_.data() + (load ? kImageShift : 0), device_span_, stream_));
  ForEachRow(host_pool, pairs, [&](std::byte* row, int64_t offset, int64_t bytes) {
    std::memcpy(row, image_.data() + offset + (load ? 0 : kImageShift), bytes);
  });
  if (&host_pool != &host_pool_) {
    ForEachRow(host_pool_, pairs, [&](std::byte* row, int64_t offset, int64_t bytes) {
      std::memcpy(row, image_.data() + offset + kImageShift, bytes);
    });
  }
  Must(device().Synchronize());

  measure();

  Must(device().Synchronize());
  Must(device().Copy(read_back_.data(), on_device, device_span_, stream_));
  Must(device().Synchronize());
  std::atomic<bool> wrong = false;
  ForEachRow(host_pool, pairs, [&](std::byte* row, int64_t offset, int64_t bytes) {
    const std::byte* arrived = load ? read_back_.data() + offset : row;
    if (std::memcmp(arrived, image_.data() + offset, bytes) != 0) wrong = true;
  });
  Require(!wrong, "the transfer moved wrong bytes");
}

std::vector<int64_t> SlotsOf(const std::vector<PageId>& pages, int page_size) {
  std::vector<int64_t> slots;
  for (int64_t page : pages) {
    for (int token = 0; token < page_size; ++token) slots.push_back(page * page_size + token);
  }
  return slots;
}

}  // namespace kvtier::bench
