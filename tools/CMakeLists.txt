find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

add_executable(kvtier-replay
  replay/chat_generator.cc
  replay/document.cc
  replay/engine.cc
  replay/files.cc
  replay/link_ceiling.cc
  replay/main.cc
  replay/model_config.cc
  replay/model_shape.cc
  replay/options.cc
  replay/plot.cc
  replay/progress.cc
  replay/quantity.cc
  replay/replay.cc
  replay/report.cc
  replay/stand_in_model.cc
  replay/sweep.cc
  replay/timeline.cc
  replay/trace_reader.cc)
target_include_directories(kvtier-replay PRIVATE .)
target_link_libraries(kvtier-replay PRIVATE
  kvtier::kvtier absl::str_format CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads)
if(KVTIER_HAVE_CUDA)
  target_sources(kvtier-replay PRIVATE replay/model_kernel.cu)
endif()

# These run once, so they are built for a quick compile.
set_source_files_properties(
  replay/main.cc replay/model_config.cc replay/model_shape.cc replay/options.cc replay/plot.cc
  replay/report.cc
  PROPERTIES COMPILE_OPTIONS -O0)
