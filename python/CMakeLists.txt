# The extension module, with the kvtier command in bin/ beside it. pip builds them into a wheel.
# Otherwise the target kvtier-python puts an importable package in this build directory.
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT Python_FOUND OR NOT nanobind_DIR)
  if(SKBUILD)
    message(FATAL_ERROR "kvtier: the package needs Python's headers (python3-dev) and nanobind")
  endif()
  message(STATUS "kvtier: leaving out the Python package (no Python with headers and nanobind)")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)

# The module's docstrings come from its stub. This is done now, so that the linter needs no build.
set(stub ${CMAKE_CURRENT_SOURCE_DIR}/kvtier/_core.pyi)
set(extract ${CMAKE_CURRENT_SOURCE_DIR}/extract_docstrings.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${stub} ${extract})
execute_process(COMMAND ${Python_EXECUTABLE} ${extract} ${stub}
  OUTPUT_VARIABLE docstring_rows COMMAND_ERROR_IS_FATAL ANY)
file(CONFIGURE OUTPUT generated/docstring_rows.inc CONTENT "@docstring_rows@" @ONLY)

# These only declare classes and pass calls on, so they are built for a quick compile. They are
# linked last: of an inline function the linker keeps the first copy.
set(declarations bindings/cache.cc bindings/host_cache.cc bindings/keys.cc
  bindings/model_geometry.cc bindings/pools.cc bindings/stores.cc bindings/transfers.cc
  bindings/model_config.cc bindings/docstrings.cc)
set_source_files_properties(${declarations} PROPERTIES COMPILE_OPTIONS -O0)
nanobind_add_module(kvtier-python NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
  bindings/cache_call.cc bindings/cache_copies.cc bindings/cache_gathers.cc
  bindings/cache_ops.cc bindings/arguments.cc bindings/interpreter.cc bindings/lifetimes.cc
  bindings/tensor.cc ${declarations})
target_include_directories(kvtier-python PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_compile_definitions(kvtier-python PRIVATE KVTIER_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvtier-python PRIVATE kvtier::kvtier absl::inlined_vector)
# Keeps our CUDA runtime apart from PyTorch's.
target_link_options(kvtier-python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(kvtier-python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY kvtier)
add_dependencies(kvtier-python kvtier-command)

if(SKBUILD)
  install(TARGETS kvtier-python LIBRARY DESTINATION kvtier COMPONENT python)
  install(TARGETS kvtier-command RUNTIME DESTINATION kvtier/bin COMPONENT python)
else()
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/kvtier/bin)
  add_custom_command(TARGET kvtier-python POST_BUILD VERBATIM
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:kvtier-command> kvtier/bin/kvtier)
  file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
    kvtier/*.py kvtier/*.pyi kvtier/*.typed)
  foreach(module ${modules})
    get_filename_component(package ${module} DIRECTORY)
    file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${package})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${CMAKE_CURRENT_BINARY_DIR}/${module}
      SYMBOLIC)
  endforeach()
endif()
