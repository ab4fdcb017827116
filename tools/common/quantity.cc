#include "common/quantity.h"

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/errors.h"
#include "kvtier/units.h"
#include "text/whole_number.h"

namespace kvtier::tools {
namespace {

constexpr int64_t kMaxBytes = 1'000'000'000'000'000'000;

}  // namespace

absl::StatusOr<int64_t> ParseCount(absl::string_view text, int64_t low, int64_t high) {
  const std::optional<int64_t> count = internal::ParseWhole(text);
  if (count && *count >= low && *count <= high) return *count;
  return BadInput(Excerpt(text), " is not a whole number from ", low, " to ", high);
}

absl::StatusOr<int64_t> ParsePoolBytes(absl::string_view text) {
  const absl::StatusOr<int64_t> bytes = ParseBytes({text.data(), text.size()});
  if (!bytes.ok()) return BadInput(Excerpt(text), " is ", bytes.status().message());
  if (*bytes < 1 || *bytes > kMaxBytes) {
    return BadInput(Excerpt(text), " is out of range; a size is from 1 byte to 1000 PB");
  }
  return *bytes;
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
    const std::optional<int64_t> pages = internal::ParseWhole(text);
    if (!pages || *pages < 1) {
      return BadInput(Excerpt(text), " is neither a number of pages nor a size with a unit");
    }
    return PoolSize{.pages = *pages};
  }
  if (absl::EndsWithIgnoreCase(text, "k")) {
    return BadInput(Excerpt(text), " could be pages or KiB; write the number out, or write KiB");
  }
  ASSIGN_OR_RETURN(const int64_t bytes, ParsePoolBytes(text));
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

std::string WithoutLogin(absl::string_view text) {
  const size_t scheme = text.find("://");
  const size_t login_end = text.rfind('@');
  if (login_end == absl::string_view::npos || login_end < scheme) return std::string(text);
  return absl::StrCat(text.substr(0, scheme), "://***", text.substr(login_end));
}

std::string Excerpt(absl::string_view text) {
  constexpr size_t kLength = 40;
  // First, since the cut could take the @ that marks a login.
  const std::string safe = WithoutLogin(text);
  return absl::StrCat("\"", absl::CHexEscape(safe.substr(0, kLength)),
                      safe.size() > kLength ? "...\"" : "\"");
}

}  // namespace kvtier::tools
