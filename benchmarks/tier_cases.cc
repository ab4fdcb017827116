// The tier/ cases: many small requests through a cache, against the same number of pages in one
// call to its store. The disk is the one that holds $TMPDIR.

#include <algorithm>
#include <iterator>
#include <numeric>
#include <optional>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "harness.h"
#include "kvtier/kv_cache.h"
#include "kvtier/stores.h"
#include "storage/redis_server.h"
#include "storage/tcp_proxy.h"

namespace kvtier::bench {
namespace {

constexpr int kPageSize = 16;
constexpr int64_t kPageBytes = 512 * kKiB;
constexpr int kRequests = 256;
constexpr int kRequestPages = 4;
constexpr int kPages = kRequests * kRequestPages;

enum class Kind { kDisk, kValkey, kSlow };

// A store with room for one and a half runs.
class Backing {
 public:
  explicit Backing(Kind kind) {
    if (kind == Kind::kDisk) {
      store_ = Must(OpenDiskStore({directory_.path(), kPages * kPageBytes * 3 / 2}));
      return;
    }
    if (const std::string why = test::WhyNoValkey(); !why.empty()) throw Skip(why);
    server_.emplace();
    if (kind == Kind::kSlow) proxy_.emplace(server_->port(), absl::Milliseconds(8));
    store_ = Must(OpenStore(proxy_ ? proxy_->url() : server_->url()));
  }

  const std::shared_ptr<PageStore>& store() const { return store_; }
  // The disk store does so itself.
  void MakeRoom() const {
    if (server_) server_->Cli({"FLUSHALL"});
  }

 private:
  test::TempDirectory directory_;
  std::optional<test::RedisServer> server_;
  std::optional<test::TcpProxy> proxy_;
  std::shared_ptr<PageStore> store_;
};

// The calls that move pages return GB/s.
class Rig {
 public:
  Rig(const Device& device, Kind kind)
      : backing_(kind),
        pool_(Must(DevicePool::Create(device, Geometry(), {.pages = kPages / 8}))),
        plain_(Must(HostPool::Create(pool_, {.pages = kPages}))),
        cache_(Must(KvCache::Create(pool_, Must(HostPool::Create(pool_, {.pages = 2 * kPages})),
                                    {.identity = {"bench"}, .storage = {backing_.store()}}))),
        copier_(Must(TransferEngine::Create(pool_, plain_))),
        hasher_(Must(PageHasher::Create({"bench"}, pool_.geometry()))) {
    FillRandom(plain_.planes().front().At(0), kPages * kPageBytes, 1);
    std::vector<PageId> all(pool_.pages());
    std::iota(all.begin(), all.end(), 0);
    Must(Must(copier_.Load(all, all, Stream())).Await());
  }

  double StoreThroughCache() {
    NewRequests();
    const int64_t before = cache_.stats().storage.stored_pages;
    const double seconds = Seconds([&] {
      for (const std::vector<Token>& tokens : requests_) {
        const Sequence sequence = Must(cache_.Begin(Must(cache_.Match(tokens))));
        Must(Must(cache_.Prepare({{sequence, std::ssize(tokens)}}, Stream())).Commit(Stream()));
        std::ranges::copy_n(sequence.pages().begin(), kRequestPages, std::back_inserter(sources_));
      }
      Must(cache_.Drain());
    });
    Require(cache_.stats().storage.stored_pages - before == kPages, "pages were not stored");
    return Rate(seconds);
  }

  double StoreAlone() {
    NewRequests();
    std::vector<PageStore::Write> writes(kPages);
    for (int i = 0; i < kPages; ++i) writes[i] = {keys_[i], PlainPage(i)};
    return Time([&] { return backing_.store()->Put(writes, absl::InfiniteFuture()); });
  }

  // Both read the pages that were stored last.
  double FetchThroughCache() const {
    Must(cache_.Clear(Tier::kDevice));
    Must(cache_.Clear(Tier::kHost));
    return Rate(Seconds([&] {
      std::vector<Prefetch> queue;
      queue.reserve(kRequests);
      for (const auto& tokens : requests_) queue.push_back(Must(cache_.StartPrefetch(tokens)));
      for (const Prefetch& prefetch : queue) {
        const Hit hit = Must(prefetch.Take(absl::InfiniteDuration())).hit();
        Require(hit.storage_tokens == int64_t{kRequestPages} * kPageSize, "pages were not fetched");
      }
    }));
  }

  double FetchAlone() const {
    std::vector<PageStore::Read> reads(kPages);
    for (int i = 0; i < kPages; ++i) reads[i] = {keys_[i], PlainPage(i)};
    return Time([&] { return backing_.store()->Get(reads, absl::InfiniteFuture()); });
  }

  // Device page i is a copy of plain page i.
  void VerifyStores() {
    const std::vector<size_t> on_device = TakePlainDigests();
    StoreThroughCache();
    FetchAlone();
    const std::vector<size_t> stored = TakePlainDigests();
    for (int i = 0; i < kPages; ++i) {
      Require(stored[i] == on_device[sources_[i]], "the cache stored wrong bytes");
    }
  }

  // The store has the plain pages.
  void VerifyFetches() const {
    const std::vector<size_t> stored = TakePlainDigests();
    FetchThroughCache();
    std::vector<PageId> targets(kRequestPages);
    for (int i = 0; i < kRequests; ++i) {
      const Sequence sequence = Must(cache_.Begin(Must(cache_.Match(requests_[i]))));
      Must(Must(cache_.Prepare({{sequence, 0}}, Stream())).Commit(Stream()));
      std::iota(targets.begin(), targets.end(), i * kRequestPages);
      Must(Must(copier_.Backup(sequence.pages(), targets, Stream())).Await());
    }
    Require(TakePlainDigests() == stored, "the cache fetched wrong bytes");
  }

 private:
  static KvGeometry Geometry() {
    const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 64,
                                                      .kv_heads = 1,
                                                      .head_dim = 128,
                                                      .dtype = DType::kBFloat16,
                                                      .page_size = kPageSize}));
    Require(geometry.page_bytes() == kPageBytes, "the page has another size");
    return geometry;
  }
  static double Rate(double seconds) { return kPages * kPageBytes / seconds / 1e9; }
  static double Time(const std::function<std::vector<absl::Status>()>& call) {
    std::vector<absl::Status> results;
    const double seconds = Seconds([&] { results = call(); });
    for (const absl::Status& result : results) Must(result);
    return Rate(seconds);
  }

  absl::Span<std::byte> PlainPage(int i) const {
    return {plain_.planes().front().At(i), kPageBytes};
  }

  // Leaves zeros in the pages.
  std::vector<size_t> TakePlainDigests() const {
    std::vector<size_t> digests(kPages);
    for (int i = 0; i < kPages; ++i) {
      const absl::Span<std::byte> page = PlainPage(i);
      digests[i] =
          std::hash<std::string_view>()({reinterpret_cast<char*>(page.data()), page.size()});
      std::ranges::fill(page, std::byte{0});
    }
    return digests;
  }

  void NewRequests() {
    backing_.MakeRoom();
    requests_.assign(kRequests, std::vector<Token>(kRequestPages * kPageSize + 1));
    keys_.clear();
    sources_.clear();
    for (std::vector<Token>& tokens : requests_) {
      std::iota(tokens.begin(), tokens.end(), next_token_++);
      for (const PageKey& key : Must(hasher_.Keys(tokens))) {
        keys_.emplace_back(key.bytes.begin(), key.bytes.end());
      }
    }
  }

  const Backing backing_;
  const DevicePool pool_;
  // The baseline's pages.
  const HostPool plain_;
  const KvCache cache_;
  const TransferEngine copier_;
  const PageHasher hasher_;
  Token next_token_ = 0;
  std::vector<std::vector<Token>> requests_;
  std::vector<std::string> keys_;
  // The device page of each key that was stored through the cache.
  std::vector<PageId> sources_;
};

Result StoreRate(Rig rig) {
  const auto [ours, alone] = Compare([&] { return rig.StoreThroughCache(); },
                                     [&] { return rig.StoreAlone(); }, {.warm_up = 2});
  rig.VerifyStores();
  return {.value = ours, .baseline = alone, .unit = "GB/s"};
}

Result FetchRate(Rig rig) {
  rig.StoreAlone();
  const auto [ours, alone] =
      Compare([&] { return rig.FetchThroughCache(); }, [&] { return rig.FetchAlone(); });
  rig.VerifyFetches();
  return {.value = ours, .baseline = alone, .unit = "GB/s"};
}

const bool tier_registered = Register([](Suite& suite) {
  for (const auto& [name, kind] :
       {std::pair("disk", Kind::kDisk), std::pair("valkey", Kind::kValkey),
        std::pair("slow", Kind::kSlow)}) {
    const Target target = RatioAtLeast(kind == Kind::kSlow ? 0.7 : 0.85);
    suite.Add(absl::StrCat("tier/", name, "/store"), target, Needs::kNothing,
              [kind = kind](Context& context) {
                return StoreRate({context.device(), kind});
              });
    suite.Add(absl::StrCat("tier/", name, "/fetch"), target, Needs::kNothing,
              [kind = kind](Context& context) {
                return FetchRate({context.device(), kind});
              });
  }
});

}  // namespace
}  // namespace kvtier::bench
