target_sources(kvtier PRIVATE
  burst_queuer.cc
  completions.cc
  dma.cc
  lane.cc
  planner.cc
  route.cc
  topology.cc
  transfer.cc
  transfer_engine.cc
  transfer_request.cc)
target_link_libraries(kvtier PRIVATE $<BUILD_INTERFACE:Boost::headers>)
