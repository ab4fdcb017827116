# Sanitizers add nothing to these checks.
if(KVTIER_SANITIZE)
  return()
endif()

find_program(KVTIER_PYTHON3 python3)
set(run ${CMAKE_CURRENT_SOURCE_DIR}/run.sh)
if(NOT TARGET PkgConfig::kvtier_hiredis)
  list(APPEND run --no-valkey)
endif()

foreach(release 0.1)
  set(folder ${CMAKE_CURRENT_SOURCE_DIR}/${release})
  add_test(NAME release-${release}-unchanged
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-unchanged.sh ${folder})

  file(GLOB sources ${folder}/cpp/*.cc)
  add_executable(kvtier-release-${release} ${sources})
  target_link_libraries(kvtier-release-${release} PRIVATE kvtier::kvtier)
  set_target_properties(kvtier-release-${release} PROPERTIES RUNTIME_OUTPUT_DIRECTORY .)
  add_dependencies(kvtier-tests kvtier-release-${release})
  add_test(NAME release-${release}-cpp
    COMMAND ${run} ${folder} $<TARGET_FILE:kvtier-release-${release}> ${folder}/data)
  set_tests_properties(release-${release}-cpp PROPERTIES TIMEOUT 300)

  if(KVTIER_BUILD_PROGRAMS AND KVTIER_PYTHON3)
    add_dependencies(kvtier-tests kvtier-replay kvtier-bench)
    add_test(NAME release-${release}-command-lines
      COMMAND ${run} ${folder} ${KVTIER_PYTHON3} ${folder}/command_lines.py
        $<TARGET_FILE:kvtier-replay> $<TARGET_FILE:kvtier-bench>)
    set_tests_properties(release-${release}-command-lines PROPERTIES TIMEOUT 300)
  elseif(KVTIER_BUILD_PROGRAMS)
    message(STATUS "kvtier: leaving out the command lines of release ${release} (no python3)")
  endif()
endforeach()
