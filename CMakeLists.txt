cmake_minimum_required(VERSION 3.25)
project(kvtier VERSION 0.1.0 LANGUAGES CXX)

option(KVTIER_CUDA "Build the CUDA device where a toolkit is found" ON)
option(KVTIER_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(KVTIER_BUILD_PROGRAMS "Build the examples and kvtier-bench" ${PROJECT_IS_TOP_LEVEL})
option(KVTIER_WERROR "Treat compiler warnings as errors" OFF)
set(KVTIER_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/Cuda.cmake)
include(cmake/Warnings.cmake)

find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(spdlog REQUIRED)
find_package(Boost 1.74 REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(PkgConfig REQUIRED)

add_library(kvtier)
add_library(kvtier::kvtier ALIAS kvtier)
target_compile_features(kvtier PUBLIC cxx_std_20)
target_include_directories(kvtier PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_link_libraries(kvtier
  PUBLIC absl::span absl::status absl::statusor absl::strings absl::time
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::str_format Threads::Threads)

add_subdirectory(src/core)
add_subdirectory(src/runtime)
add_subdirectory(src/host_pool)
add_subdirectory(src/device_pool)
add_subdirectory(src/index)
add_subdirectory(src/storage)

if(KVTIER_BUILD_PROGRAMS)
  add_subdirectory(benchmarks)
endif()

if(KVTIER_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
