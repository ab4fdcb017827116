#include "cache/stand_in.h"

#include <algorithm>
#include <functional>

#include "cache/cache_root.h"
#include "core/access.h"

namespace kvtier::test {
namespace {

constexpr int64_t kWordBytes = sizeof(uint64_t);

uint64_t Mix(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9e3779b97f4a7c15 + 1;
  return state ^ (state >> 29);
}

// What `plane` holds for these tokens: no two words are alike.
std::vector<uint64_t> RowsOf(const std::vector<uint64_t>& kv, uint64_t plane, int64_t row_words) {
  std::vector<uint64_t> words;
  words.reserve(kv.size() * row_words);
  for (const uint64_t value : kv) {
    for (int64_t word = 0; word < row_words; ++word)
      words.push_back(value + plane * row_words + word);
  }
  return words;
}

}  // namespace

Tokens Text(int topic, int64_t count) {
  Tokens tokens(count);
  for (int64_t i = 0; i < count; ++i) tokens[i] = topic * 100000 + i;
  return tokens;
}

Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

KvCache MakeCache(const Device& device, const CacheSpec& spec) {
  const KvGeometry plain = Must(KvGeometry::Mha(
      {.layers = 2, .kv_heads = 1, .head_dim = 4 * spec.row_words, .page_size = spec.page_size}));
  const KvGeometry geometry =
      Must(plain.WithSidePlanes({{1, kWordBytes * spec.row_words * spec.page_size, true}}));
  const DevicePool pool = Must(DevicePool::Create(device, geometry, {.pages = spec.device_pages}));
  return Must(KvCache::Create(
      pool, Must(HostPool::Create(pool, {.pages = spec.host_pages})),
      {.identity = spec.identity,
       .backup = spec.backup,
       .eviction = spec.eviction,
       .transfer = {.staging_bytes = std::max(64 * kKiB, 8 * geometry.page_bytes())},
       .max_events = spec.max_events,
       .storage = spec.storage}));
}

void Request::Append(const Tokens& more) {
  Must(sequence.Append(more));
  tokens = tokens + more;
}

void Request::Truncate(int64_t length) {
  Must(sequence.Truncate(length));
  tokens.resize(std::min<size_t>(tokens.size(), length));
}

StandIn::StandIn(KvCache cache, int64_t scratch_bytes)
    : cache_(std::move(cache)),
      scratch_(Must(cache_.device_pool().device().AllocatePinned(scratch_bytes))) {}

void StandIn::Compute(Request& request, int64_t from, int64_t to) const {
  request.kv.resize(to);
  uint64_t prefix = std::hash<std::string>()(request.salt);
  for (int64_t i = 0; i < to; ++i) {
    prefix = Mix(prefix, request.tokens.at(i));
    if (i >= from) request.kv[i] = Mix(prefix, weights_);
  }
}

uint64_t* StandIn::Scratch(int64_t values) {
  uint64_t* const begin = scratch_.as<uint64_t>() + scratch_used_;
  scratch_used_ += values;
  if (scratch_bytes_left() < 0) throw std::runtime_error("out of scratch memory");
  return begin;
}

int64_t StandIn::scratch_bytes_left() const { return scratch_.size() - scratch_used_ * kWordBytes; }

Request StandIn::Begin(const Tokens& tokens, const RequestScope& scope) const {
  return Begin(Must(cache_.Match(tokens, scope)), tokens, scope.salt);
}

Request StandIn::Begin(Prefix prefix, const Tokens& tokens, const std::string& salt) const {
  Request request = {Must(cache_.Begin(std::move(prefix))), tokens, salt, {}};
  Compute(request, 0, request.sequence.cached_tokens());
  return request;
}

Request StandIn::Fetch(const Tokens& tokens, const RequestScope& scope) const {
  const Prefetch prefetch = Must(cache_.StartPrefetch(tokens, scope));
  return Begin(Must(prefetch.Take(absl::InfiniteDuration())), tokens, scope.salt);
}

absl::StatusOr<Step> StandIn::Prepare(const std::vector<Row>& batch, Stream stream) const {
  std::vector<StepItem> items;
  items.reserve(batch.size());
  for (const Row& row : batch) items.emplace_back(row.request->sequence, row.tokens);
  return cache_.Prepare(items, stream);
}

void StandIn::Forward(const Step& step, const std::vector<Row>& batch, Stream stream) {
  const DevicePool& pool = cache_.device_pool();
  const int64_t page_size = pool.geometry().page_size();
  const int64_t row_bytes = pool.geometry().page_bytes() / page_size / pool.planes().size();
  const int64_t row_words = row_bytes / kWordBytes;
  const int64_t width = step.max_pages();
  std::vector<PageId> tables(batch.size() * width);
  std::vector<int32_t> lengths(batch.size());
  std::vector<int64_t> slots(step.tokens());
  Must(step.FillPageTables(absl::MakeSpan(tables), width));
  Must(step.FillLengths(absl::MakeSpan(lengths)));
  Must(step.FillSlots(absl::MakeSpan(slots)));
  for (size_t row = 0; row < batch.size(); ++row) {
    Compute(*batch[row].request, lengths[row] - batch[row].tokens, lengths[row]);
  }

  for (size_t plane = 0; plane < pool.planes().size(); ++plane) {
    const PlaneView& view = pool.planes()[plane];
    Must(step.WaitLayer(pool.geometry().planes()[plane].layer, stream));
    const int64_t* slot = slots.data();
    for (size_t row = 0; row < batch.size(); ++row) {
      const int64_t length = lengths[row];
      std::vector<uint64_t> values = RowsOf(batch[row].request->kv, plane, row_words);

      uint64_t* const source = Scratch(length * row_words);
      std::copy(values.begin(), values.end(), source);
      for (int64_t token = length - batch[row].tokens; token < length;) {
        const int64_t count = std::min(length - token, page_size - token % page_size);
        Must(pool.device().Copy(view.At(*slot / page_size, *slot % page_size),
                                source + token * row_words, count * row_bytes, stream));
        token += count;
        slot += count;
      }

      uint64_t* const actual = Scratch(length * row_words);
      for (int64_t token = 0; token < length; token += page_size) {
        Must(pool.device().Copy(actual + token * row_words,
                                view.At(tables[row * width + token / page_size]),
                                std::min(page_size, length - token) * row_bytes, stream));
      }
      reads_.push_back({actual, std::move(values)});
    }
  }
  pass_ends_.push_back(Must(pool.device().Record(stream)));
}

void StandIn::Run(const std::vector<Row>& batch, Stream stream) {
  const Step step = Must(Prepare(batch, stream));
  Forward(step, batch, stream);
  Must(step.Commit(stream));
}

void StandIn::Run(Request& request, Stream stream) {
  Run({{&request, std::ssize(request.tokens) - request.sequence.computed_tokens()}}, stream);
}

Request StandIn::Start(const Tokens& tokens, Stream stream, const RequestScope& scope) {
  Request request = Begin(tokens, scope);
  Run(request, stream);
  return request;
}

Hit StandIn::Serve(const Tokens& tokens, Stream stream, const RequestScope& scope) {
  return Start(tokens, stream, scope).sequence.hit();
}

::testing::AssertionResult StandIn::ReadsWereRight() {
  for (const Event& end : std::exchange(pass_ends_, {})) Must(end.Await(absl::Seconds(60)));
  scratch_used_ = 0;
  const std::vector<Read> reads = std::exchange(reads_, {});
  for (size_t i = 0; i < reads.size(); ++i) {
    const std::vector<uint64_t>& expected = reads[i].expected;
    const auto wrong = std::mismatch(expected.begin(), expected.end(), reads[i].actual).first;
    if (wrong == expected.end()) continue;
    return ::testing::AssertionFailure() << "read " << i << " is wrong at word "
                                         << wrong - expected.begin() << " of " << expected.size();
  }
  return ::testing::AssertionSuccess();
}

Stream BackupGate(const KvCache& cache) {
  return internal::Access::Impl(cache)->state()->link().backup_gate();
}

Stream LoadGate(const KvCache& cache) {
  return internal::Access::Impl(cache)->state()->link().load_gate();
}

::testing::AssertionResult AllPagesComeBack(const KvCache& cache) {
  const CacheStats before = cache.stats();
  Must(cache.Clear(Tier::kDevice));
  Must(cache.Clear(Tier::kHost));
  const CacheStats after = cache.stats();
  for (const TierStats& tier : {before.device, before.host, after.device, after.host}) {
    if (tier.free_pages + tier.evictable_pages == tier.pages) continue;
    return ::testing::AssertionFailure() << tier.free_pages << " pages are free and "
                                         << tier.evictable_pages << " evictable, of " << tier.pages;
  }
  if (after.device.cached_pages + after.host.cached_pages == 0)
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "pages are still cached";
}

}  // namespace kvtier::test
