find_package(GTest REQUIRED)

# Tests spend their time in the library, so their own code is built for a quick compile.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

# kvtier_internals is the library with every symbol in reach, and kvtier_shared is the shared one.
# Whichever of them kvtier is not, is made of its objects.
if(BUILD_SHARED_LIBS)
  add_library(kvtier_internals STATIC $<TARGET_OBJECTS:kvtier>)
  add_library(kvtier_shared ALIAS kvtier)
  set(relinked kvtier_internals)
else()
  add_library(kvtier_internals ALIAS kvtier)
  add_library(kvtier_shared SHARED EXCLUDE_FROM_ALL $<TARGET_OBJECTS:kvtier>)
  kvtier_export_public_symbols(kvtier_shared)
  set(relinked kvtier_shared)
endif()
set_target_properties(${relinked} PROPERTIES LINKER_LANGUAGE CXX)
target_include_directories(${relinked} PUBLIC ${PROJECT_SOURCE_DIR}/include)
get_target_property(public_libraries kvtier INTERFACE_LINK_LIBRARIES)
get_target_property(all_libraries kvtier LINK_LIBRARIES)
list(FILTER public_libraries INCLUDE REGEX "^absl::")
list(FILTER all_libraries EXCLUDE REGEX "^::@")
target_link_libraries(${relinked} PUBLIC ${public_libraries} PRIVATE ${all_libraries})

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
add_subdirectory(exports)
add_subdirectory(releases)
add_subdirectory(replay)
add_subdirectory(runtime)
add_subdirectory(server)
add_subdirectory(pools)
add_subdirectory(transfer)
add_subdirectory(index)
add_subdirectory(storage)
add_subdirectory(stress)
add_subdirectory(tier)
