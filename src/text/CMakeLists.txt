target_sources(kvtier PRIVATE document.cc line_reader.cc)
# Headers only, so an installed library's users do not need it.
target_link_libraries(kvtier PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
