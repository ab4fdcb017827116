#include "transfer_rig.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>
#include <span>
#include <thread>

#include "absl/strings/str_format.h"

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

// A draw for each value of 16 random bits, as bf16.
std::vector<uint16_t> NormalDraws(float deviation) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<uint16_t> draws(1 << 16);
  for (uint16_t& draw : draws) draw = (std::bit_cast<uint32_t>(normal(random)) + 0x8000) >> 16;
  return draws;
}

// Every row is a multiple of 32 values, so the large ones fall on the same channels in each.
void MakeNormal(std::span<uint16_t> random_bits) {
  static const std::vector<uint16_t> usual = NormalDraws(1);
  static const std::vector<uint16_t> large = NormalDraws(20);
  for (size_t i = 0; i < random_bits.size(); ++i) {
    random_bits[i] = (i % 32 == 0 ? large : usual)[random_bits[i]];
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
    auto* piece = reinterpret_cast<uint16_t*>(image_.data() + i * kPiece);
    const int64_t bytes = std::min(kPiece, image_.size() - i * kPiece);
    FillRandom(piece, bytes, i);
    if (spec.contents == Contents::kNormal) MakeNormal({piece, piece + bytes / 2});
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

void TransferRig::FillDevice(bool with_image) const {
  Must(device().Copy(device_pool_.planes().front().base,
                     image_.data() + (with_image ? 0 : kImageShift), device_span_, stream_));
}

void TransferRig::Checked(Direction direction, const PagePairs& pairs,
                          const std::function<void()>& measure) {
  if (host_pool_.layout() != HostLayout::kPacked)
    return Checked(host_pool_, direction, pairs, measure);
  const bool load = direction == Direction::kLoad;
  FillDevice(load);
  Must(Must(engine_.Backup(pairs.device, pairs.host, stream_)).Await());
  FillDevice(!load);
  Must(device().Synchronize());

  measure();

  Must(device().Synchronize());
  if (!load) {
    FillDevice(false);
    Must(Must(engine_.Load(pairs.host, pairs.device, stream_)).Await());
  }
  RequireImage(host_pool_, Direction::kLoad, pairs);
}

void TransferRig::Checked(const HostPool& host_pool, Direction direction, const PagePairs& pairs,
                          const std::function<void()>& measure) {
  const bool load = direction == Direction::kLoad;
  FillDevice(!load);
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
  RequireImage(host_pool, direction, pairs);
}

void TransferRig::RequireImage(const HostPool& host_pool, Direction direction,
                               const PagePairs& pairs) const {
  std::atomic<bool> wrong = false;
  const auto compare = [&](const std::byte* arrived, int64_t offset, int64_t bytes) {
    if (std::memcmp(arrived, image_.data() + offset, bytes) != 0) wrong = true;
  };
  if (direction == Direction::kBackup) {
    ForEachRow(host_pool, pairs, compare);
  } else {
    const std::byte* on_device = device_pool_.planes().front().base;
    Must(device().Copy(read_back_.data(), on_device, device_span_, stream_));
    Must(device().Synchronize());
    InParallel(std::ssize(pairs.device), [&](int64_t i) {
      for (const PlaneView& view : device_pool_.planes()) {
        const int64_t offset = view.At(pairs.device[i]) - on_device;
        compare(read_back_.data() + offset, offset, page_size() * view.token_stride);
      }
    });
  }
  Require(!wrong, "the transfer moved wrong bytes");
}

std::vector<int64_t> SlotsOf(const std::vector<PageId>& pages, int page_size) {
  std::vector<int64_t> slots;
  for (int64_t page : pages) {
    for (int token = 0; token < page_size; ++token) slots.push_back(page * page_size + token);
  }
  return slots;
}

std::string PathsBetween(const LaneStats& before, const LaneStats& after) {
  const double all = after.bytes() - before.bytes();
  std::string text;
  for (const auto& [name, bytes] : {std::pair{"direct", after.direct_bytes - before.direct_bytes},
                                    {"staged", after.staged_bytes - before.staged_bytes},
                                    {"mapped", after.mapped_bytes - before.mapped_bytes}}) {
    if (bytes > 0)
      absl::StrAppendFormat(&text, "%s%s %.0f%%", text.empty() ? "" : ", ", name,
                            100 * bytes / all);
  }
  return text;
}

void AddRigCase(Suite& suite, std::string name, Target target, const RigSpec& spec,
                std::function<Result(TransferRig&)> run) {
  const std::string key = absl::StrFormat("transfers/%s/%d/%s/%d/%d/%d", spec.shape, spec.page_size,
                                          HostLayoutName(spec.layout), spec.transfer_bytes,
                                          spec.host_bytes, static_cast<int>(spec.contents));
  suite.Add(
      std::move(name), target, Needs::kGpu,
      [key, spec, run = std::move(run)](Context& context) {
        return run(context.Shared<TransferRig>(key, context.device(), spec));
      },
      key);
}

}  // namespace kvtier::bench
