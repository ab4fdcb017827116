if(NOT KVTIER_BUILD_PROGRAMS)
  return()
endif()

# These tests run the programs, which they find beside themselves.
kvtier_add_test(replay command_test.cc doctor_test.cc groups_test.cc input_test.cc program.cc
  replay_test.cc sessions_test.cc store_command_test.cc store_test.cc
  sweep_test.cc ../storage/redis_server.cc)
add_dependencies(kvtier-replay-test kvtier-quick-start kvtier-engine-loop kvtier-replay
  kvtier-command)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(ZLIB REQUIRED)
target_link_libraries(kvtier-replay-test PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
