find_package(GTest REQUIRED)

# Tests spend their time in the library, so their own code is built for a quick compile.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

add_subdirectory(support)
add_custom_target(kvtier-tests)

# One test program, kvtier-NAME-test, from the sources that follow.
function(kvtier_add_test name)
  add_executable(kvtier-${name}-test ${ARGN})
  target_link_libraries(kvtier-${name}-test PRIVATE kvtier_test_support GTest::gmock_main)
  target_precompile_headers(kvtier-${name}-test REUSE_FROM kvtier_test_support)
  add_dependencies(kvtier-tests kvtier-${name}-test)
  add_test(NAME ${name} COMMAND kvtier-${name}-test --gtest_brief=1
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

add_subdirectory(cache)
add_subdirectory(cache_ops)
add_subdirectory(core)
add_subdirectory(replay)
add_subdirectory(runtime)
add_subdirectory(pools)
add_subdirectory(transfer)
add_subdirectory(index)
add_subdirectory(storage)
