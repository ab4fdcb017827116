set(generated ${PROJECT_BINARY_DIR}/generated)
set(schema ${CMAKE_CURRENT_SOURCE_DIR}/wire/protocol.fbs)
add_custom_command(OUTPUT ${generated}/protocol_generated.h
  COMMAND ${KVTIER_FLATC} --cpp --cpp-std c++17 --gen-object-api --scoped-enums -o ${generated}
    ${schema}
  DEPENDS ${schema})
add_custom_target(kvtier-protocol DEPENDS ${generated}/protocol_generated.h)
add_dependencies(kvtier kvtier-protocol)
target_include_directories(kvtier SYSTEM PRIVATE ${generated} ${KVTIER_FLATBUFFERS_INCLUDE_DIR})

target_sources(kvtier PRIVATE open_store.cc wire/message_socket.cc wire/descriptor.cc wire/messages.cc)
target_sources(kvtier PRIVATE service/account.cc service/arena.cc service/dialogue.cc
  service/exit_watch.cc service/hit_estimator.cc service/leases.cc service/listener.cc
  service/open_fetches.cc service/pool_plan.cc service/pool_set.cc service/reception.cc
  service/served_pool.cc service/server.cc)
target_sources(kvtier PRIVATE client/ask.cc client/channel.cc client/client.cc client/host_cache.cc
  client/joiner.cc client/ledger.cc client/link.cc client/membership.cc client/private_server.cc
  client/server_store.cc)
