# The Valkey store and its tests without the rest of the library, for scripts/test-tls.
cmake_minimum_required(VERSION 3.25)
project(kvtier_stores LANGUAGES CXX)

option(KVTIER_TLS "As in the library" ON)
set(KVTIER_HIREDIS ON)
set(CMAKE_CXX_STANDARD 20)
set(root ${PROJECT_SOURCE_DIR}/../../..)
include(${root}/cmake/Dependencies.cmake)
find_package(GTest REQUIRED)
if(NOT kvtier_hiredis_VERSION VERSION_GREATER_EQUAL 1)
  message(FATAL_ERROR "pkg-config must find hiredis 1.0 or later")
endif()

add_library(kvtier STATIC open_store.cc)
target_include_directories(kvtier PUBLIC ${root}/include ${root}/src)
target_link_libraries(kvtier
  PUBLIC absl::flat_hash_map absl::statusor absl::str_format absl::time Threads::Threads)
add_subdirectory(${root}/src/core core)
add_subdirectory(${root}/src/storage storage)

add_executable(kvtier-valkey-test ../redis_server.cc ../store_support.cc ../tcp_proxy.cc
  ../valkey_network_test.cc ../../support/status_matchers.cc
  $<IF:$<BOOL:${KVTIER_TLS}>,../valkey_tls_test.cc,../valkey_no_tls_test.cc>)
target_include_directories(kvtier-valkey-test PRIVATE ${root}/tests)
target_link_libraries(kvtier-valkey-test PRIVATE kvtier GTest::gmock_main)

enable_testing()
add_test(NAME valkey COMMAND kvtier-valkey-test --gtest_brief=1)
