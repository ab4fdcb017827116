#include "core/log.h"

#include <spdlog/details/null_mutex.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <memory>
#include <utility>

#include "core/mutex.h"

namespace kvtier {
namespace {

// LogLevel lists spdlog's levels from debug upwards.
spdlog::level::level_enum ToSpdlog(LogLevel level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

class ReplaceableSink : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  void Replace(LogSink sink) {
    const internal::MutexLock lock(sink_mutex_);
    std::swap(sink_, sink);
  }

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    const internal::MutexLock lock(sink_mutex_);
    if (!sink_) return fallback_.log(message);
    sink_(static_cast<LogLevel>(message.level - spdlog::level::debug),
          {message.payload.data(), message.payload.size()});
  }
  void flush_() override {}

  internal::Mutex sink_mutex_;
  LogSink sink_ ABSL_GUARDED_BY(sink_mutex_);
  spdlog::sinks::stderr_sink_st fallback_ ABSL_GUARDED_BY(sink_mutex_);
};

struct Logging {
  Logging() {
    logger.set_level(spdlog::level::warn);
    logger.set_error_handler([](const std::string&) {});
  }

  std::shared_ptr<ReplaceableSink> sink = std::make_shared<ReplaceableSink>();
  spdlog::logger logger{"kvtier", sink};
};

// Never destroyed: the library's threads may log while the process exits.
Logging& GetLogging() {
  static auto* logging = new Logging;
  return *logging;
}

}  // namespace

void SetLogSink(LogSink sink, LogLevel level) {
  GetLogging().sink->Replace(std::move(sink));
  GetLogging().logger.set_level(ToSpdlog(level));
}

void internal::Log(LogLevel level, absl::string_view message) {
  GetLogging().logger.log(ToSpdlog(level), spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace kvtier
