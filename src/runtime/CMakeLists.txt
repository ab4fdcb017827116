target_sources(kvtier PRIVATE
  device.cc
  index_fault.cc
  pool.cc
  unused_gpu.cc
  cpu/cpu_backend.cc
  cpu/cpu_cache_kernels.cc
  cpu/cpu_move.cc
  cpu/cpu_packed_move.cc
  cpu/scheduler.cc)

if(KVTIER_HAVE_CUDA)
  target_sources(kvtier PRIVATE
    cuda/cuda_backend.cc
    cuda/cuda_context.cc
    cuda/move_kernel.cu
    cuda/packed_move_kernel.cu
    cuda/page_copy_kernel.cu
    cuda/slot_kernels.cu
    cuda/slot_lookup_kernel.cu)
  target_link_libraries(kvtier PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()
