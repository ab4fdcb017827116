add_executable(kvtier-quick-start quick_start.cc)
target_link_libraries(kvtier-quick-start PRIVATE kvtier::kvtier)
add_executable(kvtier-engine-loop engine_loop.cc)
target_link_libraries(kvtier-engine-loop PRIVATE kvtier::kvtier)
