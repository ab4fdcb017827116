#include <gmock/gmock.h>
#include <zlib.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "replay/program.h"
#include "storage/temp_directory.h"

namespace kvtier::test {
namespace {

using ::testing::HasSubstr;

// A sweep reads the same input as a replay, and starts no device.
constexpr char kReadTrace[] = "--trace - --sweep 1000";
constexpr char kReadConfig[] = "--model - --page-size 1 --limit 1 --sweep 10";

std::string ToUtf16(const std::string& ascii, bool big_endian) {
  std::string text = big_endian ? "\xFE\xFF" : "\xFF\xFE";
  for (const char letter : ascii)
    text += big_endian ? std::string{0, letter} : std::string{letter, 0};
  return text;
}

std::string Gzip(std::string text) {
  constexpr int kWithGzipHeader = MAX_WBITS + 16;
  z_stream stream{};
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kWithGzipHeader, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, text.size()), 0);
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = text.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

TEST(TraceInput, IsReadHoweverItWasSaved) {
  const std::string first = TraceLine(600, 3, {1, 2});
  const std::string second = TraceLine(700, 3, {1, 3});
  const std::string plain = first + second;
  const std::vector<std::string> forms = {
      plain,
      "\xEF\xBB\xBF" + first + "\xEF\xBB\xBF" + second,
      absl::StrReplaceAll(plain, {{"\n", "\r\n"}}),
      absl::StrReplaceAll(plain, {{"\n", "\r"}}),
      "\n" + first + " \t\n\n" + second.substr(0, second.size() - 1),
      "# a comment\n" + first + "// another\n" + second,
      ToUtf16(plain, false),
      ToUtf16(plain, true),
      Gzip(plain),
      Gzip(first) + Gzip(second),
      Gzip(ToUtf16(plain, false)),
      first + R"({"hash_ids": ["1", 3.0], "output_length": " 3", "input_length": 7e2})",
      first + R"({"a": 1, "a": 2, "input_length": "700", )" + second.substr(1),
      first +
          R"({"a": {"input_length": 5}, "b": NaN, "c": "caf)"
          "\xE9"
          R"( \" NaN",)" +
          second.substr(1),
      absl::StrReplaceAll(plain, {{"[1,", "[18446744073709551615,"}, {"3]", "-3]"}}),
  };
  for (const std::string& form : forms) {
    const FlatJson run = ReplayJson(kReadTrace, form);
    EXPECT_EQ(run["input_tokens"], 1300) << form;
    EXPECT_EQ(run["sweep/0/hit_tokens"], 512) << form;
  }
}

TEST(TraceInput, ErrorsNameTheLineAndTheCause) {
  const std::string good = TraceLine(600, 3, {1, 2});
  const auto with = [&](const char* from, const char* to) {
    return absl::StrReplaceAll(good, {{from, to}});
  };
  const std::pair<std::string, std::string> cases[] = {
      {good.substr(0, 30), "not valid JSON"},
      {"[1, 2]", "a JSON array"},
      {"12", "expected a JSON object"},
      {with("input_length", "length"), "input_length is missing"},
      {with("600", "600.5"), "\"600.5\""},
      {with("600", "0"), "from 1 to"},
      {with("600", "\"1.000\""), "no separators"},
      {with("600", "1.000"), "no separators"},
      {with("600", "NaN"), "\"NaN\""},
      {with("600", "99999999999"), "16777216"},
      {with("600", "100"), "hash_ids has 2 ids"},
      {with(": 3", ": -3"), "output_length"},
      {with("[1, 2]", "7"), "must be a list"},
      {with("[1,", "[1.2345678901234567e18,"), "an id in hash_ids"},
      {with("timestamp", "input_length"), "twice"},
      {"{\"a\": " + std::string(100'000, '['), "nested deeper"},
      {std::string((16 << 20) + 1, 'x'), "longer than the limit"},
  };
  for (const auto& [line, cause] : cases) {
    EXPECT_TRUE(Refused(RunReplay(kReadTrace, absl::StrCat(good, "\r\n", line)),
                        {"standard input:3: ", cause}));
  }
  EXPECT_TRUE(Refused(RunReplay(kReadTrace, "\n"), {"no requests"}));
  const std::string packed = Gzip(good);
  const std::string cut = packed.substr(0, packed.size() - 1);
  for (const std::string& damaged : {cut, cut + "x"}) {
    EXPECT_TRUE(Refused(RunReplay(kReadTrace, damaged), {"damaged gzip"}));
  }
  EXPECT_TRUE(Refused(RunReplay("--device cpu --trace - --device-pages 37", good),
                      {"standard input:1: ", "needs 38 pages"}));
}

TEST(ModelInput, BuiltInModelsHaveTheirPublishedSizes) {
  const std::pair<std::string, int> bytes_a_token[] = {
      {"tiny", 64},
      {"llama-8b", 32 * 2 * 2048},
      {"llama-70b --tp 8", 80 * 2 * 256},
      {"llama-70b --tp 16", 80 * 2 * 256},
      {"deepseek-v3 --tp 8", 61 * 1152},
  };
  for (const auto& [model, bytes] : bytes_a_token) {
    EXPECT_EQ(ReplayJson("--limit 1 --sweep 10 --model " + model)["page_bytes"], 16 * bytes);
  }
}

TEST(ModelInput, ConfigsGiveTheBytesOfAToken) {
  const std::pair<std::string, int> cases[] = {
      {R"({"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32,
           "num_key_value_heads": 8, "head_dim": null, "torch_dtype": "bfloat16"})",
       32 * 2 * 8 * 128 * 2},
      {R"({"n_layer": 12, "n_embd": 768, "n_head": 12, "dtype": "float32"})", 12 * 2 * 768 * 4},
      {R"({"n_layer": 2, "n_embd": 768, "n_head": 12, "multi_query": true})", 2 * 2 * 64 * 2},
      {"\xEF\xBB\xBF{\"torch_dtype\": \"float32\", \"num_hidden_layers\": 99,\r\n"
       R"("vision_config": {"num_hidden_layers": 27}, "text_config": {"num_hidden_layers": "4",
          "num_key_value_heads": 2.0, "head_dim": 192, "v_head_dim": 128,
          "sliding_window": 4096, "use_sliding_window": false}})",
       4 * 2 * (192 + 128) * 4},
      {R"({"num_hidden_layers": 61, "num_key_value_heads": 128, "kv_lora_rank": 512,
           "qk_rope_head_dim": 64, "v_head_dim": 128})",
       61 * 1152},
      {R"({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
           "index_head_dim": 128})",
       61 * (1152 + 132)},
  };
  for (const auto& [config, bytes] : cases) {
    const FlatJson run = ReplayJson(kReadConfig, config);
    EXPECT_EQ(run["page_bytes"], bytes) << config;
    EXPECT_FALSE(run.Has("warnings/0")) << config;
  }
}

std::string ConfigWith(const std::string& member) {
  return "{\"num_hidden_layers\": 2, \"num_attention_heads\": 4, \"hidden_size\": 64,\n\n" +
         member + "\n}";
}

TEST(ModelInput, ErrorsNameTheLineAndTheCause) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("layer_types": ["linear_attention", "full_attention"])", "linear_attention"},
      {R"("mamba_d_state": 16, "time_step_limit": [0.0, Infinity])", "mamba_d_state"},
      {R"("cross_attention_layers": [1])", "cross-attention"},
      {R"("num_key_value_heads": 2.5)", "num_key_value_heads"},
      {R"("torch_dtype": "int3")", "int3"},
      {R"("num_hidden_layers": 3)", "twice"},
      {R"("text_config": {})", "num_hidden_layers is missing"},
      {R"("a": oops)", "not valid JSON"},
  };
  for (const auto& [member, cause] : cases) {
    EXPECT_TRUE(Refused(RunReplay(kReadConfig, ConfigWith(member)), {"standard input:3: ", cause}));
  }
}

TEST(Flags, SizesAreReadAsPeopleTypeThem) {
  // A page of the tiny model takes 1,024 bytes.
  const std::pair<std::string, int> cases[] = {
      {"8MiB", 8192},  {"8m", 8192},     {"8 MB", 7812}, {"8mb", 7812},
      {"0.5 Mi", 512}, {"0.001g", 1048}, {"65536", 64},
  };
  for (const auto& [size, pages] : cases) {
    const FlatJson run = ReplayJson("--device cpu --model tiny --limit 1 --host-size " + size, "",
                                    {"--device-size", size});
    EXPECT_EQ(run["device_pages"], pages) << size;
    EXPECT_EQ(run["host_pages"], pages) << size;
  }
  EXPECT_EQ(ReplayJson("--model llama-8b --limit 1 --sweep 10, 8 GiB")["sweep/1/host_pages"], 4096);
}

TEST(Flags, BadOnesAreNamed) {
  const std::pair<std::string, std::string> cases[] = {
      {"--bogus", "--bogus"},
      {"--limit", "--limit"},
      {"--limit 0", "--limit"},
      {"--page-size 1.5", "--page-size"},
      {"--concurrency -1", "--concurrency"},
      {"--device tpu", "tpu"},
      {"--device-size 8x", "--device-size"},
      {"--device-size 1,5GiB", "--device-size"},
      {"--host-size 8", "less than one page"},
      {"--host-size 1g --host-pages 5", "excludes"},
      {"--eviction fifo", "lru, learned"},
      {"--backup never", "write-back"},
      {"--model gpt", "llama-8b"},
      {"--model llama-8b --tp 3", "8 KV heads"},
      {"--trace /no/such/file", "/no/such/file"},
      {"--trace /", "directory"},
      {"--trace - --model -", "both"},
      {"--timeline /no/such/file", "cannot write"},
      {"--plot a.svg", "--sweep"},
      {"--sweep 1,000", "thousands"},
      {"--sweep 10k", "pages or KiB"},
      {"--corrupt 1:99999999999", "past the host pool"},
  };
  for (const auto& [flags, cause] : cases) {
    EXPECT_TRUE(Refused(RunReplay("--device cpu --model tiny " + flags), {cause})) << flags;
  }
}

TEST(Flags, AnInputIsNeverOverwritten) {
  const TempDirectory folder;
  WriteFile(folder / "trace", TraceLine(5, 1, {1}));
  EXPECT_TRUE(
      Refused(RunReplay("--trace " + folder / "trace" + " --timeline " + folder / "./trace"),
              {"overwritten"}));
}

TEST(Flags, APoolThatTheMachineCannotHoldIsAFailure) {
  const Outcome outcome =
      RunReplay("--device cpu --model llama-8b --device-pages 1 --host-size 100TiB");
  EXPECT_EQ(outcome.exit_status, 3);
  EXPECT_THAT(outcome.err, HasSubstr("host pool"));
}

TEST(Flags, HelpSucceeds) {
  const Outcome outcome = RunReplay("--help");
  EXPECT_EQ(outcome.exit_status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("--prompts-only"));
}

}  // namespace
}  // namespace kvtier::test
