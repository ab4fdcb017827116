# Sets KVTIER_HAVE_CUDA, and enables the CUDA language if a toolkit is present. Dependencies.cmake
# reports what it lacks.
set(KVTIER_HAVE_CUDA OFF)
if(KVTIER_CUDA)
  # 12.1 lets a kernel take more than 4 KB of arguments.
  find_package(CUDAToolkit 12.1 QUIET)
endif()

if(KVTIER_CUDA AND CUDAToolkit_FOUND)
  # NVIDIA packs these headers apart from the compiler, and vLLM's image leaves them out.
  find_path(KVTIER_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h
    HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV CPLUS_INCLUDE_PATH ENV CPATH)
  kvtier_need(KVTIER_NVTX_INCLUDE_DIR
    cuda-nvtx-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The last entry carries PTX too, for later cards.
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      set(architectures 80-real 89-real 90-real 100)
    else()
      set(architectures 80-real 89-real 90)
    endif()
    # Cached like CMake's own default, or a parent that enables CUDA later would have none.
    set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures")
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  # CMake 3.25.1 does not know nvcc's flag for C++20.
  if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;--expt-relaxed-constexpr>")
  set(KVTIER_HAVE_CUDA ON)
  add_compile_definitions(KVTIER_HAVE_CUDA)
  message(STATUS "kvtier: CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
elseif(KVTIER_REQUIRE_CUDA AND KVTIER_CUDA)
  string(CONCAT kvtier_cuda_problem "KVTIER_REQUIRE_CUDA is on, and no CUDA toolkit 12.1 or later "
    "was found. Put its nvcc on PATH, or set CUDAToolkit_ROOT.")
elseif(KVTIER_REQUIRE_CUDA)
  set(kvtier_cuda_problem "KVTIER_REQUIRE_CUDA is on, and KVTIER_CUDA is off.")
else()
  message(STATUS "kvtier: leaving out the CUDA device (KVTIER_CUDA is off, or no toolkit 12.1+ found)")
endif()
