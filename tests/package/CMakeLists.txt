# A project of its own that uses kvtier as an engine would. scripts/test-package builds it.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

set(KVTIER_GIT_URL "" CACHE STRING "Fetch kvtier from here, in place of finding it installed")
set(KVTIER_GIT_TAG "" CACHE STRING "The commit to fetch")

if(KVTIER_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(kvtier GIT_REPOSITORY ${KVTIER_GIT_URL} GIT_TAG ${KVTIER_GIT_TAG})
  FetchContent_MakeAvailable(kvtier)
else()
  find_package(kvtier 0.1 REQUIRED)
endif()

add_executable(consumer consumer.cc)
target_link_libraries(consumer PRIVATE kvtier::kvtier)

enable_testing()
add_test(NAME consumer COMMAND consumer)
