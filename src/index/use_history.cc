#include "index/use_history.h"

#include <bit>
#include <cmath>
#include <limits>
#include <utility>

namespace kvtier::internal {
namespace {

// A stretch costs about 120 bytes beside its tags. The floors give a small cache enough to learn
// from.
constexpr int64_t kPagesPerStretch = 4;
constexpr int64_t kTagsPerPage = 38;
constexpr int64_t kLeastStretches = 8192;
constexpr int64_t kLeastTags = 1 << 20;

constexpr uint8_t kMostForks = 15;

// Until more requests than this say otherwise, one may resume anywhere. Counts fade over the
// second.
constexpr float kPriorResumptions = 4;
constexpr float kRememberedResumptions = 1024;

char TagOf(uint32_t fingerprint) { return static_cast<char>(fingerprint); }

// A stretch is named by its first page's fingerprint. Of what is left after a split only the tags
// are known, so that is named by the page before it and its first tag.
uint32_t NameOfRest(uint32_t before, char tag) {
  return before * 0x9e3779b1U + static_cast<uint8_t>(tag) + 1;
}

uint8_t LogLevel(uint32_t count) {
  return std::min<uint32_t>(std::bit_width(count), Traits::kLevels - 1);
}

void AddFork(uint8_t& forks) { forks += forks < kMostForks; }

}  // namespace

UseHistory::UseHistory(int64_t capacity)
    : max_stretches_(std::max(kLeastStretches, capacity / kPagesPerStretch)),
      max_tags_(std::max(kLeastTags, capacity * kTagsPerPage)),
      stretches_(kBands) {
  for (int band = 0; band < kBands; ++band) {
    stretches_[band].previous = stretches_[band].next = band;
  }
}

std::vector<UseHistory::Piece> UseHistory::Record(absl::Span<const uint32_t> fingerprints,
                                                  uint32_t duration) {
  const auto size = static_cast<int32_t>(fingerprints.size());
  std::vector<Match> matches;
  int32_t known = 0;
  while (known < size) {
    std::optional<Match> match = Claim(fingerprints, known, duration);
    if (!match) break;
    known = match->end;
    if (!matches.empty()) {
      Match& before = matches.back();
      if (before.past.time != match->past.time) {
        AddFork(before.past.forks);
      } else if (before.past.forks > 1) {
        --before.past.forks;
      } else {
        match->begin = before.begin;
        matches.pop_back();
      }
    }
    matches.push_back(*match);
  }

  if (!matches.empty()) CountResumption(matches.back());

  // New pages share the fate of a line of requests that they extend, but not of a shared prefix.
  if (known < size && !matches.empty() && matches.back().past.forks == 0) {
    matches.back().end = size;
  } else if (known < size) {
    if (!matches.empty()) AddFork(matches.back().past.forks);
    matches.push_back({.begin = known, .end = size});
  }

  // The last goes first, so that no stretch is forgotten before its descendants.
  std::vector<Piece> pieces(matches.size());
  for (size_t i = matches.size(); i-- > 0;) {
    const Match& match = matches[i];
    const int32_t length = match.end - match.begin;
    const Traits traits = Describe(match, i > 0 ? &matches[i - 1] : nullptr, size - known);
    pieces[i] = {match.begin, match.end,
                 Add(fingerprints.subspan(match.begin, length), match.past, traits,
                     std::sqrt(static_cast<float>(length) / static_cast<float>(size)))};
  }
  Advance();
  return pieces;
}

std::vector<UseHistory::Piece> UseHistory::Recall(absl::Span<const uint32_t> fingerprints) const {
  std::vector<Piece> pieces;
  for (int32_t at = 0; at < std::ssize(fingerprints); at = pieces.back().end) {
    const StretchId id = Find(fingerprints, at);
    const auto same = static_cast<int32_t>(CountSame(id, fingerprints, at));
    if (same == 0) break;
    pieces.push_back({at, at + same, id});
  }
  return pieces;
}

std::optional<float> UseHistory::HitDensity(StretchId id, uint32_t time) const {
  const Stretch& stretch = stretches_[id];
  if (stretch.tags.empty() || stretch.past.time != time) return std::nullopt;
  return stretch.spoilt ? 0 : model_.HitDensity(stretch.traits, stretch.band, now_ - time);
}

void UseHistory::CountResumption(const Match& match) {
  Resumptions& seen = resumptions_[match.kind];
  if (seen.total >= kRememberedResumptions) {
    for (float& count : seen.counts) count = count < 1e-9F ? 0 : count / 2;
    seen.total /= 2;
  }
  ++seen.counts[LogLevel(match.unused)];
  ++seen.total;
}

// The page serves the requests that resume within a window after it. Each gains the whole piece up
// to there for one window, so if they resume anywhere alike, every page is worth the piece's own.
float UseHistory::WorthOfWindow(const Piece& piece, int32_t place, int64_t window) const {
  const Resumptions& seen = resumptions_[stretches_[piece.stretch].traits.kind];
  const int32_t distance = piece.end - 1 - place;
  float for_each_page = 0;
  for (int level = LogLevel(std::max<int64_t>(1, distance - window)); level <= LogLevel(distance);
       ++level) {
    const auto width = static_cast<float>(1 << (level - 1));
    for_each_page = std::max(for_each_page, seen.counts[level] / width);
  }
  const auto gain = static_cast<float>(place + 1 - piece.begin);
  return (for_each_page * gain + kPriorResumptions) / (seen.total + kPriorResumptions);
}

StretchId UseHistory::Find(absl::Span<const uint32_t> fingerprints, int32_t at) const {
  auto found = by_name_.find(fingerprints[at]);
  if (found == by_name_.end() && at > 0) {
    found = by_name_.find(NameOfRest(fingerprints[at - 1], TagOf(fingerprints[at])));
  }
  return found == by_name_.end() ? kNoStretch : found->second;
}

size_t UseHistory::CountSame(StretchId id, absl::Span<const uint32_t> fingerprints,
                             int32_t at) const {
  if (id == kNoStretch) return 0;
  const std::string& tags = stretches_[id].tags;
  const size_t limit = std::min(tags.size(), fingerprints.size() - at);
  size_t same = 0;
  while (same < limit && tags[same] == TagOf(fingerprints[at + same])) ++same;
  return same;
}

// Takes the pages from `at` on out of the stretch that starts there, and counts their use.
std::optional<UseHistory::Match> UseHistory::Claim(absl::Span<const uint32_t> fingerprints,
                                                   int32_t at, uint32_t duration) {
  const StretchId id = Find(fingerprints, at);
  const size_t same = CountSame(id, fingerprints, at);
  if (same == 0) return std::nullopt;
  Stretch& stretch = stretches_[id];
  std::string& tags = stretch.tags;

  // The wait ended when the request began, though that is known only now.
  const uint32_t age = now_ - stretch.past.time;
  const uint32_t wait = age - std::min(age, duration);
  const int band = BandOf(wait);
  for (int later = band + 1; later <= stretch.band; ++later) {
    model_.CountWait(stretch.traits, later, -stretch.weight);
  }
  model_.CountUse(stretch.traits, band,
                  stretch.weight * static_cast<float>(same) / static_cast<float>(tags.size()));

  Match match{.begin = at,
              .end = at + static_cast<int32_t>(same),
              .past = stretch.past,
              .kind = stretch.traits.kind,
              .unused = static_cast<int32_t>(tags.size() - same)};
  match.past.gap = match.past.uses == 0 ? wait : (match.past.gap + wait) / 2;
  match.past.uses += match.past.uses < std::numeric_limits<uint16_t>::max();
  if (same == tags.size()) {
    Forget(id);
    return match;
  }

  match.past.forks = 1;
  tags.substr(same).swap(tags);
  tags_ -= static_cast<int64_t>(same);
  by_name_.erase(stretch.name);
  Name(id, NameOfRest(fingerprints[match.end - 1], tags.front()));
  stretch.past.forks = 0;
  if (stretch.traits.kind != Traits::kPassedOver || band != stretch.band) {
    stretch.traits.kind = Traits::kPassedOver;
    model_.CountWait(stretch.traits, stretch.band, stretch.weight);
  }
  return match;
}

Traits UseHistory::Describe(const Match& match, const Match* before, int32_t added) {
  const Past& past = match.past;
  Traits traits;
  traits.kind = past.forks > 0  ? Traits::kShared
                : past.uses > 0 ? Traits::kContinued
                                : Traits::kNew;
  traits.levels[Traits::kUses] = past.uses < 4 ? past.uses : LogLevel(past.uses) + 1;
  traits.levels[Traits::kGap] = LogLevel(past.gap);
  traits.levels[Traits::kAdded] = LogLevel(added);
  traits.levels[Traits::kLength] = LogLevel(match.end - match.begin);
  // For new pages, the prefix that they hang from tells a question from a conversation's start.
  traits.levels[Traits::kForks] =
      traits.kind == Traits::kNew && before != nullptr ? LogLevel(before->past.forks) : past.forks;
  return traits;
}

StretchId UseHistory::Add(absl::Span<const uint32_t> fingerprints, const Past& past,
                          const Traits& traits, float weight) {
  tags_ += std::ssize(fingerprints);
  for (int band = kBands - 1;
       band >= 0 && (tags_ > max_tags_ || std::ssize(by_name_) >= max_stretches_);) {
    if (const StretchId oldest = stretches_[band].next; oldest != band) {
      Forget(oldest);
    } else {
      --band;
    }
  }

  StretchId id = first_free_;
  if (id == kNoStretch) {
    id = static_cast<StretchId>(stretches_.size());
    stretches_.emplace_back();
  } else {
    first_free_ = stretches_[id].next;
  }
  Stretch& stretch = stretches_[id];
  stretch.tags = std::string(fingerprints.size(), 0);
  std::transform(fingerprints.begin(), fingerprints.end(), stretch.tags.begin(), TagOf);
  stretch.weight = weight;
  stretch.past = past;
  stretch.past.time = now_;
  stretch.traits = traits;
  stretch.spoilt = false;
  Name(id, fingerprints.front());
  Link(id, 0);
  return id;
}

void UseHistory::Advance() {
  ++now_;
  for (int band = 0; band < kBands; ++band) {
    for (StretchId id = stretches_[band].next;
         id != band && now_ - stretches_[id].past.time >= kBandStart[band + 1];
         id = stretches_[band].next) {
      if (band + 1 == kBands) {
        Forget(id);
      } else {
        Unlink(id);
        Link(id, band + 1);
      }
    }
  }
  model_.Tick();
}

// A stretch that has the name already is forgotten.
void UseHistory::Name(StretchId id, uint32_t name) {
  if (const auto other = by_name_.find(name); other != by_name_.end()) Forget(other->second);
  by_name_.emplace(name, id);
  stretches_[id].name = name;
}

void UseHistory::Link(StretchId id, int band) {
  Stretch& stretch = stretches_[id];
  stretch.band = band;
  stretch.next = band;
  stretch.previous = std::exchange(stretches_[band].previous, id);
  stretches_[stretch.previous].next = id;
  model_.CountWait(stretch.traits, band, stretch.weight);
}

void UseHistory::Unlink(StretchId id) {
  const Stretch& stretch = stretches_[id];
  stretches_[stretch.previous].next = stretch.next;
  stretches_[stretch.next].previous = stretch.previous;
}

void UseHistory::Forget(StretchId id) {
  Unlink(id);
  Stretch& stretch = stretches_[id];
  by_name_.erase(stretch.name);
  tags_ -= std::ssize(stretch.tags);
  std::string().swap(stretch.tags);
  stretch.next = std::exchange(first_free_, id);
}

}  // namespace kvtier::internal
