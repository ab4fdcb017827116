target_sources(kvtier PRIVATE attention.cc dtypes.cc families.cc layer_types.cc model_config.cc
  recurrent_state.cc refusals.cc section.cc)
