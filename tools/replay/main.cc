// kvtier-replay, which is `kvtier replay` as a program of its own.

#include "replay/command.h"

int main(int argc, char** argv) {
  namespace tools = kvtier::tools;
  return tools::Run(tools::replay::kCommand, "kvtier-replay", {argv + (argc > 0), argv + argc});
}
