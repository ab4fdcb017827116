#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtier::internal {

// One object of a config, which remembers the keys that were asked for. Copies share it.
//
// An error does not stop the reading: look-ups go on with values in range, and status(), which all
// sections of a file share, keeps the first. A key that is null counts as unset, and has no
// default.
class Section {
 public:
  // The names that model families give one thing. The first that is set counts.
  using Keys = std::initializer_list<absl::string_view>;

  static constexpr int kMaxDimension = 1 << 20;

  static absl::StatusOr<Section> Parse(std::string text, std::string file);

  absl::Status status() const;
  // `cause` reads on from the key's name.
  void Fail(absl::string_view key, absl::string_view cause) const;

  // Adds defaults behind those that it has, written as "head_dim=128 sliding_window=4096".
  void AddDefaults(absl::string_view defaults) const;
  // Looks in this section first, and then in `base`.
  Section Over(const Section& base) const;

  // The name that is set.
  std::optional<std::string> Find(Keys keys) const;
  std::optional<int> Whole(Keys keys, int low = 1, int high = kMaxDimension) const;
  // Like Whole, where two of the names with different values are an error.
  std::optional<int> Agreed(Keys keys, int low = 1, int high = kMaxDimension) const;
  int Required(Keys keys, int low = 1, int high = kMaxDimension) const;
  // Above 0, and at most kMaxDimension.
  double Factor(absl::string_view key) const;
  std::optional<bool> Flag(Keys keys) const;
  // In lower case. Empty if it is unset, a list or an object.
  std::string Word(Keys keys) const;
  std::optional<std::vector<int>> Wholes(Keys keys, int low, int high = kMaxDimension) const;
  // A list of words, or the letters of a string.
  std::optional<std::vector<std::string>> Words(Keys keys) const;
  std::optional<Section> Enter(Keys keys) const;
  // The objects of a list.
  std::vector<Section> Items(absl::string_view key) const;

  // Counts keys as understood. `keys` has spaces between them.
  void Ignore(absl::string_view keys) const;
  // The keys and defaults that nobody asked for, but for those that are null, false, 0 or empty.
  std::vector<std::string> Unread() const;

 private:
  struct Object;
  struct Value;

  explicit Section(std::shared_ptr<Object> object) : objects_{std::move(object)} {}

  std::optional<Value> Look(Keys keys) const;
  Section Inside(const Value& value) const;
  int ToWhole(const Value& value, int low, int high) const;
  // Those that are searched, in order, defaults included.
  std::vector<Object*> Chain() const;

  std::vector<std::shared_ptr<Object>> objects_;
};

}  // namespace kvtier::internal
