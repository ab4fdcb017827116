// As much of a libcuda.so.1 as the CUDA runtime needs to find it too old.

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int cuDriverGetVersion(int* version) {
  *version = 11040;
  return 0;
}
