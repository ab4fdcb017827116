// Where the Valkey store's password comes from.

#include <unistd.h>

#include "storage/store_support.h"

namespace kvtier::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class ValkeyPassword : public ::testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_VALKEY();
    server_.emplace().Cli({"ACL", "SETUSER", "engine", "on", "> s3cret@/", "~*", "+@all"});
    url_ = "redis://engine@" + server_->address();
  }
  void TearDown() override { EXPECT_THAT(log_.text(), Not(HasSubstr("s3cret"))); }

  const CapturedLog log_;
  const TempDirectory directory_;
  const std::string file_ = directory_ / "password";
  std::optional<RedisServer> server_;
  std::string url_;
};

TEST_F(ValkeyPassword, ComesFromAFileAPipeOrTheEnvironment) {
  WriteFile(file_, " s3cret@/\r\n");
  EXPECT_EQ(Put(OpenPatient(url_, "password_file=" + file_), {"a"}, 100), "+");

  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  ASSERT_EQ(write(ends[1], " s3cret@/", 9), 9);
  close(ends[1]);
  const Store piped = OpenPatient(url_, absl::StrCat("password_file=/dev/fd/", ends[0]));
  close(ends[0]);
  server_->Cli({"CLIENT", "KILL", "USER", "engine"});
  EXPECT_EQ(Get(piped, {"a"}, 100), "+");

  server_->Cli({"CONFIG", "SET", "requirepass", "s3cret"});
  setenv("KVTIER_TEST_PASSWORD", "s3cret", 1);
  const Store store = OpenPatient(server_->url(), "password_env=KVTIER_TEST_PASSWORD");
  unsetenv("KVTIER_TEST_PASSWORD");
  EXPECT_EQ(Get(store, {"a"}, 100), "+");
}

TEST_F(ValkeyPassword, AChangedFileCountsForTheNextConnection) {
  WriteFile(file_, " s3cret@/\n");
  const Store store = OpenPatient(url_, "password_file=" + file_);
  WriteFile(file_, "s3cret2\n");
  server_->Cli({"ACL", "SETUSER", "engine", "resetpass", ">s3cret2"});
  ASSERT_EQ(server_->Cli({"CLIENT", "KILL", "USER", "engine"}), "1");
  EXPECT_EQ(Put(store, {"a"}, 100), "+");
}

TEST_F(ValkeyPassword, MistakesAreNamedWithoutIt) {
  WriteFile(file_, "\n");
  for (const auto& [url, word] : std::map<std::string, std::string>{
           {url_ + "?password_file=s3cret", "No such file"},
           {url_ + "?password_file=" + directory_.path(), "Is a directory"},
           {url_ + "?password_file=" + file_, "empty"},
           {url_ + "?password_file=/dev/zero", "16 KiB"},
           {url_ + "?password_file=" + file_ + "%00", "NUL"},
           {server_->url() + "?password_file=", "password_file"},
           {url_ + "?password_env=s3cret", "not set"},
           {url_ + "?password_env=PATH&password_file=" + file_, "only one"},
           {"redis://:s3cret@" + server_->address() + "?password_env=PATH", "only one"}}) {
    const absl::Status status = OpenStore(url).status();
    EXPECT_TRUE(IsInvalid(status, {word})) << url;
    EXPECT_THAT(status.ToString(), Not(HasSubstr("s3cret")));
  }
  WriteFile(file_, "s3cret, but wrong");
  const absl::Status status = OpenStore(url_ + "?timeout=60s&password_file=" + file_).status();
  EXPECT_TRUE(Fails(status, absl::StatusCode::kUnauthenticated, {"password"}));
  EXPECT_THAT(status.ToString(), Not(HasSubstr("s3cret")));
}

}  // namespace
}  // namespace kvtier::test
