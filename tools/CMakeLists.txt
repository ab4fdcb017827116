# Adds to `target` sources that run once, and so are built for a quick compile.
function(kvtier_cold_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -O0)
endfunction()

# What kvtier and kvtier-replay share. The cold sources come last: of an inline function the linker
# keeps the first copy.
add_library(kvtier_tools OBJECT
  common/link_ceiling.cc
  common/quantity.cc
  replay/chat_generator.cc
  replay/conversations.cc
  replay/engine.cc
  replay/files.cc
  replay/group_rows.cc
  replay/pool_sizes.cc
  replay/progress.cc
  replay/replay.cc
  replay/sessions.cc
  replay/stand_in_model.cc
  replay/sweep.cc
  replay/sweep_pool.cc
  replay/timeline.cc
  replay/trace_file.cc
  replay/trace_reader.cc
  replay/trace_rows.cc)
if(KVTIER_HAVE_CUDA)
  target_sources(kvtier_tools PRIVATE replay/model_kernel.cu)
endif()
kvtier_cold_sources(kvtier_tools common/flags.cc common/output.cc common/subcommand.cc
  replay/command.cc replay/model.cc replay/options.cc replay/plot.cc
  replay/report.cc)
target_include_directories(kvtier_tools PUBLIC .)
target_link_libraries(kvtier_tools
  PUBLIC kvtier::kvtier kvtier_text absl::str_format nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE absl::flat_hash_map CLI11::CLI11 ZLIB::ZLIB)
set_property(SOURCE common/flags.cc PROPERTY COMPILE_DEFINITIONS KVTIER_VERSION="${PROJECT_VERSION}")

add_executable(kvtier-replay $<TARGET_OBJECTS:kvtier_tools>)
target_link_libraries(kvtier-replay PRIVATE kvtier_tools kvtier_text)
kvtier_cold_sources(kvtier-replay replay/main.cc)

# A subcommand is a folder, its sources here, and a line in main.cc.
add_executable(kvtier-command $<TARGET_OBJECTS:kvtier_tools>)
set_target_properties(kvtier-command PROPERTIES OUTPUT_NAME kvtier)
target_link_libraries(kvtier-command PRIVATE kvtier_tools kvtier_text)
target_compile_options(kvtier-command PRIVATE -O0)
target_sources(kvtier-command PRIVATE main.cc)
target_sources(kvtier-command PRIVATE serve/command.cc serve/options.cc)
target_sources(kvtier-command PRIVATE clear/command.cc status/command.cc store/command.cc)
target_sources(kvtier-command PRIVATE
  doctor/build.cc doctor/command.cc doctor/gpus.cc doctor/memory.cc doctor/system_files.cc)

if(kvtier_metrics_FOUND)
  target_sources(kvtier-command PRIVATE serve/metrics.cc)
  target_link_libraries(kvtier-command PRIVATE PkgConfig::kvtier_metrics)
else()
  target_sources(kvtier-command PRIVATE serve/metrics_absent.cc)
  message(STATUS "kvtier: without cpp-httplib or prometheus-cpp; kvtier serve has no --metrics")
endif()

# What the library was built with, for the doctor.
set(has_uring $<TARGET_EXISTS:PkgConfig::kvtier_liburing>)
set(has_hiredis $<TARGET_EXISTS:PkgConfig::kvtier_hiredis>)
set(has_tls $<AND:${has_hiredis},$<BOOL:${KVTIER_TLS}>,$<TARGET_EXISTS:OpenSSL::SSL>>)
set_property(SOURCE doctor/build.cc PROPERTY COMPILE_DEFINITIONS
  KVTIER_HAS_LIBURING=${has_uring} KVTIER_HAS_HIREDIS=${has_hiredis} KVTIER_HAS_TLS=${has_tls}
  KVTIER_HAS_METRICS=$<BOOL:${kvtier_metrics_FOUND}>)
if(KVTIER_HAVE_CUDA)
  target_link_libraries(kvtier-command PRIVATE CUDA::cudart_static)
endif()
