#include "replay/plot.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/json_line.h"
#include "common/quantity.h"

namespace kvtier::tools::replay {
namespace {

constexpr double kWidth = 760;
constexpr double kHeight = 480;
constexpr double kLeft = 76;
constexpr double kRight = kWidth - 28;
constexpr double kTop = 92;
constexpr double kBottom = kHeight - 80;
// Keeps the outermost points and their labels inside the frame.
constexpr double kInset = 28;
constexpr double kLabelWidth = 64;
constexpr size_t kSubtitleLength = 105;
// One for each routing, or without replicas for each policy.
constexpr const char* kColors[] = {"#0072b2", "#d55e00", "#009e73"};

std::string EscapeXml(const std::string& text) {
  // Through JSON and back, for what is not UTF-8.
  auto valid = nlohmann::json::parse(JsonLine(std::string(text))).get<std::string>();
  std::ranges::replace_if(valid, absl::ascii_iscntrl, ' ');
  return absl::StrReplaceAll(valid, {{"&", "&amp;"},
                                     {"<", "&lt;"},
                                     {">", "&gt;"},
                                     {"\xEF\xBF\xBE", " "},  // XML has no U+FFFE or U+FFFF
                                     {"\xEF\xBF\xBF", " "}});
}

std::string Text(double x, double y, absl::string_view style, const std::string& text) {
  return absl::StrFormat("<text x='%.1f' y='%.1f' %s>%s</text>\n", x, y, style, EscapeXml(text));
}

std::string Line(double x1, double y1, double x2, double y2, absl::string_view style) {
  return absl::StrFormat("<line x1='%.1f' y1='%.1f' x2='%.1f' y2='%.1f' %s/>\n", x1, y1, x2, y2,
                         style);
}

class Chart {
 public:
  explicit Chart(const SweepResult& sweep)
      : sweep_(sweep), logarithmic_(sweep.host_pages.back() >= 8 * sweep.host_pages.front()) {
    double highest = 0.01;
    for (const SweepResult::Curve& curve : sweep.curves) {
      for (size_t i = 0; i < sweep.host_pages.size(); ++i) {
        highest = std::max(highest, sweep.HitRatio(curve, i));
      }
    }
    for (const int percent : {20, 10, 5, 2, 1}) {
      if (100 * highest <= 8 * percent) grid_percent_ = percent;
    }
    top_percent_ = static_cast<int>(std::ceil(100 * highest / grid_percent_)) * grid_percent_;
  }

  std::string Axes(int64_t page_bytes) const {
    std::string svg;
    for (int percent = 0; percent <= top_percent_; percent += grid_percent_) {
      const double y = Y(percent / 100.0);
      svg += Line(kLeft, y, kRight, y, percent == 0 ? "stroke='#666'" : "stroke='#e4e4e4'");
      svg += Text(kLeft - 8, y + 4, "text-anchor='end'", absl::StrFormat("%d%%", percent));
    }
    for (double labelled = -kLabelWidth; const int64_t pages : sweep_.host_pages) {
      const double x = X(pages);
      svg += Line(x, kBottom, x, kBottom + 5, "stroke='#666'");
      if (x - labelled < kLabelWidth) continue;
      labelled = x;
      svg += Text(x, kBottom + 20, "text-anchor='middle'",
                  FormatBytes(static_cast<double>(pages) * page_bytes));
      svg += Text(x, kBottom + 36, "text-anchor='middle' fill='#777'", FormatCount(pages));
    }
    svg += Text((kLeft + kRight) / 2, kHeight - 16, "text-anchor='middle' font-size='13'",
                logarithmic_ ? "Host memory and pages (log scale)" : "Host memory and pages");
    svg += Text(-(kTop + kBottom) / 2, 26,
                "text-anchor='middle' font-size='13' transform='rotate(-90)'",
                "Input tokens found in the cache");
    return svg;
  }

  // The curve, and its entry in the legend. Policies differ in dashes too, for print.
  std::string Curve(size_t number) const {
    const SweepResult::Curve& curve = sweep_.curves[number];
    const bool lru = curve.policy == EvictionPolicy::kLru;
    const bool routed = sweep_.replicas > 0;
    const size_t column = routed ? static_cast<size_t>(curve.routing) : number;
    const char* color = kColors[routed ? column : lru];
    const std::string name = routed
                                 ? absl::StrCat(NameOf(curve.policy), ", ", NameOf(curve.routing))
                                 : NameOf(curve.policy);
    const std::string stroke = absl::StrFormat("stroke='%s' stroke-width='2'%s", color,
                                               lru ? " stroke-dasharray='6 4'" : "");
    std::string points;
    std::string marks;
    for (size_t i = 0; i < sweep_.host_pages.size(); ++i) {
      const int64_t pages = sweep_.host_pages[i];
      const double ratio = sweep_.HitRatio(curve, i);
      absl::StrAppendFormat(&points, "%s%.1f,%.1f", i == 0 ? "" : " ", X(pages), Y(ratio));
      absl::StrAppendFormat(&marks,
                            "<circle cx='%.1f' cy='%.1f' r='3.5' fill='%s'><title>%s, %s pages: "
                            "%.4f</title></circle>\n",
                            X(pages), Y(ratio), color, name, FormatCount(pages), ratio);
    }
    const double x = kLeft + (routed ? 190.0 : 90.0) * column;
    const double y = kTop - 18 + (routed ? (lru ? -8 : 8) : 0);
    return absl::StrFormat("<polyline points='%s' fill='none' %s/>\n", points, stroke) + marks +
           Line(x, y, x + 26, y, stroke) + Text(x + 32, y + 4, "font-size='13'", name);
  }

 private:
  double X(int64_t pages) const {
    const auto scale = [&](double value) { return logarithmic_ ? std::log(value) : value; };
    const double low = scale(sweep_.host_pages.front());
    const double high = scale(sweep_.host_pages.back());
    const double along = high > low ? (scale(pages) - low) / (high - low) : 0.5;
    return std::lerp(kLeft + kInset, kRight - kInset, along);
  }

  double Y(double ratio) const { return std::lerp(kBottom, kTop, 100 * ratio / top_percent_); }

  const SweepResult& sweep_;
  bool logarithmic_;
  int grid_percent_ = 0;
  int top_percent_ = 0;
};

}  // namespace

std::string PlotSweep(const SweepResult& sweep, int64_t page_bytes, const std::string& subtitle) {
  std::string svg = absl::StrFormat(
      "<svg xmlns='http://www.w3.org/2000/svg' width='%g' height='%g' viewBox='0 0 %g %g' "
      "font-family='sans-serif' font-size='12' fill='#222'>\n"
      "<rect width='100%%' height='100%%' fill='white'/>\n",
      kWidth, kHeight, kWidth, kHeight);
  std::string title = "Hit ratio by host memory";
  if (sweep.replicas > 0) {
    absl::StrAppend(&title, ": one shared pool or ", sweep.replicas, " private ones");
  }
  svg += Text(kLeft, 30, "font-size='17' font-weight='bold'", title);
  // A long subtitle shrinks to fit.
  const double font_size =
      12 * std::min(1.0, static_cast<double>(kSubtitleLength) / subtitle.size());
  svg += Text(kLeft, 50, absl::StrFormat("fill='#555' font-size='%.1f'", font_size), subtitle);
  const Chart chart(sweep);
  svg += chart.Axes(page_bytes);
  // LRU's dashes go on top, so that both curves show where they coincide.
  for (size_t curve = sweep.curves.size(); curve-- > 0;) svg += chart.Curve(curve);
  return svg + "</svg>\n";
}

}  // namespace kvtier::tools::replay
