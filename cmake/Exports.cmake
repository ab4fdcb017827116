# Makes the shared library `target` export the public API and nothing else.
function(kvtier_export_public_symbols target)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  target_link_options(${target} PRIVATE LINKER:--version-script=${script})
  if(NOT KVTIER_SANITIZE) # Clang leaves a sanitizer's runtime to the program.
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  set_target_properties(${target} PROPERTIES
    VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
    VISIBILITY_INLINES_HIDDEN ON
    DEFINE_SYMBOL ""
    LINK_DEPENDS ${script})
  # A version script cannot bring back what a parent project's default has hidden.
  set_property(TARGET ${target} PROPERTY CXX_VISIBILITY_PRESET)
endfunction()
