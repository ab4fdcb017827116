#include "replay/program.h"

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "storage/temp_directory.h"

namespace kvtier::test {

FlatJson::FlatJson(const std::string& text) {
  const nlohmann::json flat = nlohmann::json::parse(text).flatten();
  for (const auto& item : flat.items()) {
    if (item.value().is_number()) numbers_[item.key().substr(1)] = item.value().get<double>();
    if (item.value().is_string()) strings_[item.key().substr(1)] = item.value().get<std::string>();
  }
}

Outcome RunProgram(const std::string& name, const std::string& flags, const std::string& input,
                   const std::vector<std::string>& words) {
  std::vector<std::string> arguments = absl::StrSplit(flags, ' ', absl::SkipEmpty());
  arguments.insert(arguments.begin(),
                   std::filesystem::read_symlink("/proc/self/exe").replace_filename(name));
  arguments.insert(arguments.end(), words.begin(), words.end());
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();

  const TempDirectory folder;
  WriteFile(folder / "0", input);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_addopen(&actions, stream, (folder / std::to_string(stream)).c_str(),
                                     O_RDWR | O_CREAT, 0600);
  }
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (error != 0 || waitpid(child, &status, 0) != child) {
    throw std::runtime_error("cannot run " + arguments[0]);
  }
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), ReadFile(folder / "1"),
          ReadFile(folder / "2")};
}

FlatJson ReplayJson(const std::string& flags, const std::string& input,
                    const std::vector<std::string>& words) {
  const Outcome outcome = RunReplay("--json " + flags, input, words);
  if (outcome.exit_status != 0) {
    throw std::runtime_error(
        absl::StrCat(flags, ": exit status ", outcome.exit_status, "\n", outcome.err));
  }
  return FlatJson(outcome.out);
}

::testing::AssertionResult Refused(const Outcome& outcome,
                                   std::initializer_list<std::string> words) {
  bool refused = outcome.exit_status == 2 && outcome.out.empty();
  for (const std::string& word : words) refused &= absl::StrContains(outcome.err, word);
  return ::testing::AssertionResult(refused) << "exit status " << outcome.exit_status << "\n"
                                             << outcome.out << outcome.err;
}

std::string TraceLine(int64_t input_length, int64_t output_length, const std::vector<int>& ids) {
  return absl::StrCat(R"({"timestamp": 0, "input_length": )", input_length,
                      R"(, "output_length": )", output_length, R"(, "hash_ids": [)",
                      absl::StrJoin(ids, ", "), "]}\n");
}

}  // namespace kvtier::test
