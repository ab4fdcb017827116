target_sources(kvtier PRIVATE
  device.cc
  page_allocator.cc
  pool.cc
  cpu/cpu_backend.cc
  cpu/cpu_move.cc
  cpu/scheduler.cc)

if(KVTIER_HAVE_CUDA)
  target_sources(kvtier PRIVATE
    cuda/cuda_backend.cc
    cuda/cuda_context.cc
    cuda/move_kernel.cu)
  target_link_libraries(kvtier PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()
