# Knows nothing of the cache. The library and the programs each link their own copy.
add_library(kvtier_text OBJECT document.cc line_reader.cc)
target_include_directories(kvtier_text PUBLIC ..)
target_link_libraries(kvtier_text
  PUBLIC absl::status absl::statusor absl::strings nlohmann_json::nlohmann_json)
