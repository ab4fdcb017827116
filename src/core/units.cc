#include "kvtier/units.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::InvalidArgument;

constexpr char kSize[] = "a size such as 8GiB, 8 GB, 1.5g or 512MiB";
constexpr char kDuration[] = "a duration such as 500ms, 30s, 1h30m or 7d";
constexpr char kTimeUnits[] = "; the units are ns, us, ms, s, m, h, d and w";
constexpr char kComma[] = "ambiguous: a comma may mark decimals or thousands; write ";

// Text pasted from a document has no-break spaces, and either sign for micro.
std::string Plain(std::string_view text) {
  std::string plain =
      absl::StrReplaceAll(absl::string_view(text.data(), text.size()),
                          {{"\u00a0", " "}, {"\u202f", " "}, {"\u00b5", "u"}, {"\u03bc", "u"}});
  absl::StripAsciiWhitespace(&plain);
  return plain;
}

// Removes a number, and the spaces after it, from the start of `text`.
std::optional<double> TakeNumber(absl::string_view& text) {
  // In a hexadecimal number too, a final B is the unit.
  const absl::string_view digits = absl::StripSuffix(text, "B");
  double number = 0;
  const char* end = absl::from_chars(digits.data(), digits.data() + digits.size(), number).ptr;
  if (end == digits.data() || !std::isfinite(number) || number < 0) return std::nullopt;
  text = absl::StripLeadingAsciiWhitespace(text.substr(end - digits.data()));
  return number;
}

std::optional<double> BytesOf(absl::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const size_t prefix = absl::string_view("kmgtp").find(unit.front());
  if (prefix == absl::string_view::npos) return std::nullopt;
  const auto power = static_cast<double>(prefix + 1);
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000.0, power);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024.0, power);
  return std::nullopt;
}

std::optional<absl::Duration> DurationOf(absl::string_view unit) {
  constexpr std::pair<absl::Duration, const char*> kUnits[] = {
      {absl::Nanoseconds(1), " ns nsec nsecs nanosecond nanoseconds "},
      {absl::Microseconds(1), " us usec usecs microsecond microseconds "},
      {absl::Milliseconds(1), " ms msec msecs millisecond milliseconds "},
      {absl::Seconds(1), " s sec secs second seconds "},
      {absl::Minutes(1), " m min mins minute minutes "},
      {absl::Hours(1), " h hr hrs hour hours "},
      {absl::Hours(24), " d day days "},
      {absl::Hours(24 * 7), " w wk wks week weeks "}};
  for (const auto& [length, names] : kUnits) {
    if (absl::StrContains(names, absl::StrCat(" ", unit, " "))) return length;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  const std::string plain = Plain(text);
  absl::string_view rest = absl::StripPrefix(plain, "+");
  const std::optional<double> count = TakeNumber(rest);
  if (count && absl::StartsWith(rest, ",")) return InvalidArgument(kComma, kSize);
  const std::optional<double> unit = BytesOf(absl::AsciiStrToLower(rest));
  if (!count || !unit) return InvalidArgument("not ", kSize);
  if (*count * *unit >= 0x1p62) return InvalidArgument("4 EiB or more; write ", kSize);
  return std::llround(*count * *unit);
}

absl::StatusOr<absl::Duration> ParseDuration(std::string_view text) {
  const std::string plain = absl::AsciiStrToLower(Plain(text));
  // Abseil knows "0" and "inf", and is exact in what it reads.
  if (absl::Duration exact; absl::ParseDuration(plain, &exact) && exact >= absl::ZeroDuration()) {
    return exact;
  }
  absl::string_view rest = absl::StripPrefix(plain, "+");
  absl::Duration sum;
  do {
    const std::optional<double> count = TakeNumber(rest);
    if (!count) return InvalidArgument("not ", kDuration);
    if (absl::StartsWith(rest, ",")) return InvalidArgument(kComma, kDuration);
    if (rest.empty()) return InvalidArgument("ambiguous: a number has no unit; write ", kDuration);
    const size_t letters = std::ranges::find_if_not(rest, absl::ascii_isalpha) - rest.begin();
    const std::optional<absl::Duration> unit = DurationOf(rest.substr(0, letters));
    if (!unit) return InvalidArgument("not ", kDuration, kTimeUnits);
    sum += *count * *unit;
    rest = absl::StripLeadingAsciiWhitespace(rest.substr(letters));
  } while (!rest.empty());
  return sum;
}

}  // namespace kvtier
