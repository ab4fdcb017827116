target_sources(kvtier PRIVATE backlog.cc fence.cc geometry.cc log.cc page_allocator.cc run_list.cc units.cc)
target_link_libraries(kvtier PRIVATE spdlog::spdlog)
