target_sources(kvtier PRIVATE attention.cc dtypes.cc families.cc layer_types.cc model_config.cc
  recurrent_state.cc refusals.cc section.cc)
# Its objects become part of the library, so an installed one's users need nothing more.
target_link_libraries(kvtier PRIVATE $<BUILD_INTERFACE:kvtier_text>)
