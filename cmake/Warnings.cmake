# Warnings and sanitizers for the project's own C++.
set(kvtier_cxx_flags -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 and 13 raise these falsely inside the standard library and absl::StatusOr.
  list(APPEND kvtier_cxx_flags -Wno-restrict -Wno-maybe-uninitialized)
endif()
if(KVTIER_UNITY AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # It takes the included sources for headers.
  list(APPEND kvtier_cxx_flags -Wno-subobject-linkage)
endif()
if(KVTIER_WERROR)
  list(APPEND kvtier_cxx_flags -Werror)
endif()
if(KVTIER_SANITIZE)
  list(APPEND kvtier_cxx_flags
    -fsanitize=${KVTIER_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${KVTIER_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${kvtier_cxx_flags}>")
