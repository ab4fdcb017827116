#include "replay/quantity.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "replay/errors.h"

namespace kvtier::replay {
namespace {

// Doubles hold every whole number below this.
constexpr double kExactLimit = 9007199254740992.0;
constexpr double kMaxBytes = 1e18;

// What one of `unit`, in lower case, is in bytes.
std::optional<double> UnitBytes(absl::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const size_t prefix = absl::string_view("kmgtp").find(unit.front());
  if (prefix == absl::string_view::npos) return std::nullopt;
  const auto power = static_cast<double>(prefix + 1);
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000.0, power);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024.0, power);
  return std::nullopt;
}

}  // namespace

std::optional<int64_t> ParseWhole(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (int64_t whole = 0; absl::SimpleAtoi(text, &whole)) return whole;
  if (text.find_first_not_of("0123456789+-.eE") != absl::string_view::npos) return std::nullopt;
  if (text.size() <= 7 && absl::EndsWith(text, ".000") && text.front() != '0') return std::nullopt;
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || std::abs(value) >= kExactLimit ||
      value != std::floor(value)) {
    return std::nullopt;
  }
  return static_cast<int64_t>(value);
}

absl::StatusOr<int64_t> ParseBytes(absl::string_view text) {
  const std::string plain = absl::AsciiStrToLower(
      absl::StripAsciiWhitespace(absl::StrReplaceAll(text, {{"\u00a0", " "}, {"\u202f", " "}})));
  const size_t unit_start = std::min(plain.find_first_not_of("0123456789."), plain.size());
  const std::optional<double> unit =
      UnitBytes(absl::StripAsciiWhitespace(absl::string_view(plain).substr(unit_start)));
  double count = 0;
  if (!unit || !absl::SimpleAtod(plain.substr(0, unit_start), &count)) {
    return BadInput(Excerpt(text), " is not a size such as 8GiB, 8 GB, 1.5g or 512MiB");
  }
  const double bytes = count * *unit;
  if (bytes < 1 || bytes > kMaxBytes) {
    return BadInput(Excerpt(text), " is out of range; a size is from 1 byte to 1000 PB");
  }
  return std::llround(bytes);
}

absl::StatusOr<int64_t> PoolSize::InPages(int64_t page_bytes) const {
  if (pages > 0) return pages;
  if (bytes < page_bytes) {
    return BadInput(FormatBytes(bytes), " is less than one page, which takes ",
                    FormatBytes(page_bytes));
  }
  return bytes / page_bytes;
}

absl::StatusOr<PoolSize> ParsePoolSize(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (text.empty() || absl::ascii_isdigit(text.back())) {
    const std::optional<int64_t> pages = ParseWhole(text);
    if (!pages || *pages < 1) {
      return BadInput(Excerpt(text), " is neither a number of pages nor a size with a unit");
    }
    return PoolSize{.pages = *pages};
  }
  if (absl::EndsWithIgnoreCase(text, "k")) {
    return BadInput(Excerpt(text), " could be pages or KiB; write the number out, or write KiB");
  }
  ASSIGN_OR_RETURN(const int64_t bytes, ParseBytes(text));
  return PoolSize{.bytes = bytes};
}

std::string FormatBytes(double bytes) {
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < std::size(kUnits); ++unit) bytes /= 1024;
  return absl::StrFormat("%.*g %s", bytes >= 999.5 ? 4 : 3, bytes, kUnits[unit]);
}

std::string FormatCount(int64_t count) {
  std::string text = absl::StrCat(count);
  for (int at = static_cast<int>(text.size()) - 3; at > (count < 0); at -= 3) text.insert(at, ",");
  return text;
}

std::string Excerpt(absl::string_view text) {
  constexpr size_t kLength = 40;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kLength)),
                      text.size() > kLength ? "...\"" : "\"");
}

}  // namespace kvtier::replay
