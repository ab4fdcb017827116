find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(kvtier-bench harness.cc main.cc)
target_link_libraries(kvtier-bench
  PRIVATE kvtier absl::str_format CLI11::CLI11 nlohmann_json::nlohmann_json)
# Nothing in it is timed, and its headers are slow to optimise.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

# Files of cases, in the order in which they run.
target_sources(kvtier-bench PRIVATE transfer_cases.cc transfer_rig.cc)
if(KVTIER_HAVE_CUDA AND TARGET CUDA::cublas)
  target_sources(kvtier-bench PRIVATE overlap_cases.cc)
  target_link_libraries(kvtier-bench PRIVATE CUDA::cublas)
endif()
if(KVTIER_HAVE_CUDA)
  target_sources(kvtier-bench PRIVATE cache_kernel_cases.cc dense_copy.cu)
  target_link_libraries(kvtier-bench PRIVATE CUDA::cudart_static)
endif()
target_sources(kvtier-bench PRIVATE storage_cases.cc tier_cases.cc ../tests/storage/redis_server.cc
  ../tests/storage/tcp_proxy.cc)
set_source_files_properties(storage_cases.cc tier_cases.cc ../tests/storage/redis_server.cc
  ../tests/storage/tcp_proxy.cc
  PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/tests)
target_sources(kvtier-bench PRIVATE cache_cases.cc)
# These run the kvtier command, which they find beside kvtier-bench.
set(server_sources shared_cases.cc server_cases.cc ../tests/server/child_process.cc)
target_sources(kvtier-bench PRIVATE ${server_sources})
set_source_files_properties(${server_sources}
  PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/tests)
add_dependencies(kvtier-bench kvtier-command)
