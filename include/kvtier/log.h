#pragma once

#include <functional>
#include <string_view>

namespace kvtier {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

// Called from any thread, one call at a time. It must not call back into the library.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;

// Sends the process's messages of `level` and above to `sink`. An empty sink stands for the
// default one, standard error. Thread-safe. The library keeps `sink` until the next call.
void SetLogSink(LogSink sink, LogLevel level = LogLevel::kWarning);

}  // namespace kvtier
