#include "index/learned_evictor.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

namespace kvtier::internal {
namespace {

// Candidates rated for the first choice in a series of evictions, and for each further one.
constexpr size_t kSampleSize = 64;
constexpr size_t kSampleRenewal = 16;
constexpr int kMostHalvings = 31;

}  // namespace

LearnedEvictor::LearnedEvictor(int64_t capacity)
    : history_(capacity), pages_(capacity), roles_(capacity) {
  candidates_.front().reserve(capacity);
}

void LearnedEvictor::OnInsert(const NewEntry& entry) {
  pages_[entry.id] = {.fingerprint = static_cast<uint32_t>(entry.digest),
                      .time = history_.now(),
                      .serial = ++insertions_};
  roles_[entry.id] = {};
  sample_.clear();
  last_victim_ = kNoEntry;
}

void LearnedEvictor::OnUse(const ChainUse& use) {
  const uint32_t now = history_.now();
  std::vector<uint32_t> fingerprints(use.entries.size());
  for (size_t i = 0; i < fingerprints.size(); ++i) {
    fingerprints[i] = pages_[use.entries[i]].fingerprint;
  }
  // The request was running by the time that its first new page came.
  const bool has_new = use.hits < std::ssize(use.entries);
  const uint32_t duration = has_new ? now - pages_[use.entries[use.hits]].time : 0;
  for (const UseHistory::Piece& piece : history_.Record(fingerprints, duration)) {
    for (const EntryId id : use.entries.subspan(piece.begin, piece.end - piece.begin)) {
      pages_[id].stretch = piece.stretch;
      pages_[id].time = now;
    }
  }
  sample_.clear();
  last_victim_ = next_victim_ = kNoEntry;
}

void LearnedEvictor::OnGroupsUse(absl::Span<const uint64_t> digests,
                                 absl::Span<const GroupUse> groups) {
  const uint32_t now = history_.now();
  uint32_t duration = 0;
  for (const GroupUse& group : groups) {
    if (group.hits == std::ssize(group.entries)) continue;
    duration = std::max(duration, now - pages_[group.entries[group.hits]].time);
  }
  const std::vector<uint32_t> fingerprints(digests.begin(), digests.end());
  const std::vector<UseHistory::Piece> pieces = history_.Record(fingerprints, duration);
  for (const GroupUse& group : groups) Assign(group, pieces, now);
  sample_.clear();
  last_victim_ = next_victim_ = kNoEntry;
}

void LearnedEvictor::OnReturn(absl::Span<const uint64_t> digests, const GroupUse& chain) {
  const std::vector<uint32_t> fingerprints(digests.begin(), digests.end());
  size_t i = 0;
  for (const UseHistory::Piece& piece : history_.Recall(fingerprints)) {
    for (; i < chain.entries.size() && chain.places[i] < piece.end; ++i) {
      const EntryId id = chain.entries[i];
      pages_[id].stretch = piece.stretch;
      pages_[id].time = history_.TimeOf(piece.stretch);
      roles_[id] = {};
    }
  }
  sample_.clear();
  last_victim_ = next_victim_ = kNoEntry;
}

// A page shares the fate of the stretch that it ends in. So does the last window of each stretch,
// where requests resume. Earlier windows serve only a request that turns off there.
void LearnedEvictor::Assign(const GroupUse& group, absl::Span<const UseHistory::Piece> pieces,
                            uint32_t now) {
  size_t i = group.entries.size();
  for (auto piece = pieces.rbegin(); piece != pieces.rend(); ++piece) {
    for (int64_t later = 0; i > 0 && group.places[i - 1] >= piece->begin; ++later) {
      const EntryId id = group.entries[--i];
      pages_[id].stretch = piece->stretch;
      pages_[id].time = now;
      roles_[id] = {.alone = group.window > 0, .vital = group.window == 0 || later < group.window};
      if (roles_[id].vital) continue;
      const float worth = history_.WorthOfWindow(*piece, group.places[i], group.window);
      roles_[id].halvings = std::clamp(-std::ilogb(worth) - 1, 0, kMostHalvings);
    }
  }
}

void LearnedEvictor::AddCandidate(EntryId id) {
  Page& page = pages_[id];
  std::vector<EntryId>& candidates = CandidatesLike(id);
  page.place = static_cast<int32_t>(candidates.size());
  candidates.push_back(id);
  if (last_victim_ == kNoEntry) return;
  const Page& victim = pages_[std::exchange(last_victim_, kNoEntry)];
  if (page.stretch == victim.stretch && page.time == victim.time) next_victim_ = id;
}

void LearnedEvictor::RemoveCandidate(EntryId id) {
  const int32_t place = pages_[id].place;
  std::vector<EntryId>& candidates = CandidatesLike(id);
  candidates[place] = candidates.back();
  pages_[candidates.back()].place = place;
  candidates.pop_back();
  pages_[id].place = -1;
  if (id == next_victim_) next_victim_ = kNoEntry;
}

EntryId LearnedEvictor::PopVictim() {
  last_victim_ = next_victim_ != kNoEntry ? next_victim_ : Choose();
  RemoveCandidate(last_victim_);
  // The rest of its stretch goes next, so that no second one loses a part.
  if (roles_[last_victim_].vital) {
    history_.Spoil(pages_[last_victim_].stretch, pages_[last_victim_].time);
  }
  if (roles_[last_victim_].alone) next_victim_ = NeighbourLike(last_victim_);
  return last_victim_;
}

// A window's entries mostly lie side by side, and a sample would miss the last few.
EntryId LearnedEvictor::NeighbourLike(EntryId id) const {
  for (const EntryId other : {id - 1, id + 1}) {
    if (other < 0 || other >= std::ssize(pages_)) continue;
    const Page& page = pages_[other];
    if (page.place >= 0 && page.stretch == pages_[id].stretch && page.time == pages_[id].time &&
        roles_[other] == roles_[id]) {
      return other;
    }
  }
  return kNoEntry;
}

LearnedEvictor::Rating LearnedEvictor::Rate(EntryId id) const {
  const Page& page = pages_[id];
  const uint32_t age = history_.now() - page.time;
  if (page.stretch != kNoStretch) {
    const float density = history_.HitDensity(page.stretch, page.time).value_or(0);
    return {id, density / static_cast<float>(uint64_t{1} << roles_[id].halvings), age};
  }
  // Its request may still be running, so it stays until the cache has turned over once.
  const bool recent = insertions_ - page.serial < pages_.size();
  return {id, recent ? std::numeric_limits<float>::max() : 0, age};
}

void LearnedEvictor::Sample() {
  const auto& [ends, alone] = candidates_;
  if (ends.size() + alone.size() <= kSampleSize) {
    sample_.clear();
    for (const std::vector<EntryId>& candidates : candidates_) {
      for (const EntryId id : candidates) sample_.push_back(Rate(id));
    }
    return;
  }
  std::erase_if(sample_, [&](const Rating& rating) { return pages_[rating.id].place < 0; });
  // Choose leaves the most promising at the end.
  const size_t kept = std::min(sample_.size(), kSampleSize - kSampleRenewal);
  sample_.resize(kSampleSize);
  // Separate passes let the cache misses of each overlap.
  const absl::Span<Rating> fresh = absl::MakeSpan(sample_).subspan(kept);
  for (size_t i = 0; i < fresh.size(); ++i) {
    const std::vector<EntryId>& from =
        ends.empty() || (i % 2 == 1 && !alone.empty()) ? alone : ends;
    fresh[i].id = from[random_() % from.size()];
  }
  for (const Rating& rating : fresh) history_.Prefetch(pages_[rating.id].stretch);
  for (Rating& rating : fresh) rating = Rate(rating.id);
}

EntryId LearnedEvictor::Choose() {
  Sample();
  // The order is total, so that it does not depend on the standard library.
  std::sort(sample_.begin(), sample_.end(), [&](const Rating& a, const Rating& b) {
    if (a.density != b.density) return a.density < b.density;
    return std::tie(b.age, pages_[a.id].serial, a.id) < std::tie(a.age, pages_[b.id].serial, b.id);
  });
  // Recency decides, unless the model is sure enough of a better victim.
  const Rating& poorest = sample_.front();
  const Rating& oldest =
      *std::max_element(sample_.begin(), sample_.end(),
                        [](const Rating& a, const Rating& b) { return a.age < b.age; });
  const float doubt = history_.model().Doubt();
  const Rating& choice = oldest.density <= poorest.density * doubt ? oldest : poorest;
  // A window that requests have passed is as young as its conversation, so recency says nothing.
  const auto passed = std::ranges::find_if(
      sample_, [&](const Rating& rating) { return roles_[rating.id].halvings > 0; });
  return passed != sample_.end() && passed->density <= choice.density * doubt ? passed->id
                                                                              : choice.id;
}

}  // namespace kvtier::internal
