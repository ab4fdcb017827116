add_library(kvtier_stress OBJECT footprint.cc machine.cc stress.cc)
target_link_libraries(kvtier_stress PRIVATE kvtier_test_support)
# See footprint.cc.
target_link_options(kvtier_stress INTERFACE LINKER:--wrap=posix_memalign)
target_precompile_headers(kvtier_stress REUSE_FROM kvtier_test_support)

add_executable(kvtier-stress main.cc)
target_link_libraries(kvtier-stress PRIVATE kvtier_stress kvtier_cache_users kvtier_test_support)
add_dependencies(kvtier-tests kvtier-stress)
# The fewest rounds that it runs take a few seconds.
add_test(NAME stress COMMAND kvtier-stress --time=0s)
set_tests_properties(stress PROPERTIES TIMEOUT 900)

kvtier_add_test(stress-checks checks_test.cc)
target_link_libraries(kvtier-stress-checks-test PRIVATE kvtier_stress kvtier_cache_users)
