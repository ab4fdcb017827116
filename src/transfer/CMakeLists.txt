target_sources(kvtier PRIVATE
  completions.cc
  dma.cc
  lane.cc
  planner.cc
  request.cc
  route.cc
  step_queuer.cc
  topology.cc
  transfer.cc
  transfer_engine.cc)
target_link_libraries(kvtier PRIVATE $<BUILD_INTERFACE:Boost::headers>)
