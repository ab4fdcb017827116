# Sanitizers add symbols of their own, and nothing to these checks.
if(KVTIER_SANITIZE)
  return()
endif()

add_executable(kvtier-shared-consumer ../package/consumer.cc)
target_link_libraries(kvtier-shared-consumer PRIVATE kvtier_shared)
set_target_properties(kvtier-shared-consumer PROPERTIES RUNTIME_OUTPUT_DIRECTORY .)
add_dependencies(kvtier-tests kvtier-shared-consumer kvtier_internals)

add_test(NAME shared-consumer COMMAND kvtier-shared-consumer)
add_test(NAME exports COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh
  $<TARGET_FILE:kvtier_shared> $<TARGET_FILE:kvtier_internals> ${PROJECT_SOURCE_DIR}/include/kvtier)
