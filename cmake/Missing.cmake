# Collects what the build lacks, by Debian's package names, so that one error names it all.

# kvtier_need(VARIABLE PACKAGE...): the packages are missing unless VARIABLE is true.
macro(kvtier_need found)
  if(NOT ${found})
    list(APPEND kvtier_missing ${ARGN})
  endif()
endmacro()

# The same for packages without which a feature is left out.
macro(kvtier_want found)
  if(NOT ${found})
    list(APPEND kvtier_wanted ${ARGN})
  endif()
endmacro()

# Stops if a needed package is missing, or if kvtier_cuda_problem is set.
function(kvtier_stop_if_missing)
  set(report "")
  if(kvtier_missing)
    list(JOIN kvtier_missing " " packages)
    string(APPEND report "\nPackages are missing or too old. On Debian or Ubuntu:\n"
      "  apt install ${packages}")
    if(kvtier_wanted)
      list(JOIN kvtier_wanted " " packages)
      string(APPEND report "\nThese are optional, and docs/install.md says what each adds:\n"
        "  apt install ${packages}")
    endif()
  endif()
  if(kvtier_cuda_problem)
    string(APPEND report "\n${kvtier_cuda_problem}")
  endif()
  if(report)
    message(FATAL_ERROR "kvtier cannot be built.${report}")
  endif()
endfunction()

# Without a compiler CMake would stop at once, and can look for no library.
function(kvtier_stop_if_no_compiler)
  include(CheckLanguage)
  check_language(CXX)
  set(compiler ${CMAKE_CXX_COMPILER})
  unset(CMAKE_CXX_COMPILER CACHE) # The check drops any arguments in CXX.
  if(compiler)
    return()
  endif()
  set(kvtier_missing g++ pkg-config libabsl-dev libspdlog-dev libboost-dev nlohmann-json3-dev
    libssl-dev flatbuffers-compiler libflatbuffers-dev libnuma-dev libxxhash-dev libcli11-dev
    zlib1g-dev python3-dev)
  set(kvtier_wanted liburing-dev libhiredis-dev libcpp-httplib-dev prometheus-cpp-dev)
  if(KVTIER_REQUIRE_CUDA)
    set(kvtier_cuda_problem "KVTIER_REQUIRE_CUDA is on, so it also needs a CUDA toolkit.")
  endif()
  kvtier_stop_if_missing()
endfunction()
