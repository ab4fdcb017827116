#include "runtime/cuda/cuda_context.h"

#include "core/status.h"

namespace kvtier::internal {
namespace {

template <typename Function>
Function* FindDriverFunction(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr);
#endif
  return reinterpret_cast<Function*>(function);
}

// Looked up and not linked, so that one binary runs with or without a driver.
struct Driver {
#define KVTIER_DRIVER_FUNCTION(name) FindDriverFunction<decltype(name)>(#name)
  decltype(cuDeviceGet)* get_device = KVTIER_DRIVER_FUNCTION(cuDeviceGet);
  decltype(cuDevicePrimaryCtxRetain)* retain = KVTIER_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  decltype(cuCtxGetCurrent)* get_current = KVTIER_DRIVER_FUNCTION(cuCtxGetCurrent);
  decltype(cuCtxSetCurrent)* set_current = KVTIER_DRIVER_FUNCTION(cuCtxSetCurrent);
  decltype(cuPointerGetAttribute)* get_attribute = KVTIER_DRIVER_FUNCTION(cuPointerGetAttribute);
#undef KVTIER_DRIVER_FUNCTION
};

const Driver& GetDriver() {
  static const Driver driver;
  return driver;
}

std::optional<AddressRange> QueryRange(const void* address, CUpointer_attribute begin_attribute,
                                       CUpointer_attribute size_attribute) {
  const auto pointer = reinterpret_cast<CUdeviceptr>(address);
  CUdeviceptr begin = 0;
  size_t size = 0;
  if (GetDriver().get_attribute(&begin, begin_attribute, pointer) != CUDA_SUCCESS ||
      GetDriver().get_attribute(&size, size_attribute, pointer) != CUDA_SUCCESS ||
      pointer < begin || pointer - begin >= size) {
    return std::nullopt;
  }
  return AddressRange{reinterpret_cast<std::byte*>(begin),
                      reinterpret_cast<std::byte*>(begin + size)};
}

}  // namespace

absl::Status CudaStatus(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  absl::StatusCode code = absl::StatusCode::kInternal;
  if (error == cudaErrorMemoryAllocation) code = absl::StatusCode::kResourceExhausted;
  if (error == cudaErrorHostMemoryAlreadyRegistered) code = absl::StatusCode::kAlreadyExists;
  // The default stream gives this while a blocking stream is being captured, and is sound
  // afterwards.
  if (error == cudaErrorStreamCaptureImplicit) code = absl::StatusCode::kFailedPrecondition;
  return {code,
          absl::StrCat(call, ": ", cudaGetErrorString(error), " (", cudaGetErrorName(error), ")")};
}

absl::StatusOr<CUcontext> RetainContext(int ordinal) {
  const Driver& driver = GetDriver();
  if (!driver.get_device || !driver.retain || !driver.get_current || !driver.set_current ||
      !driver.get_attribute) {
    return absl::FailedPreconditionError("the CUDA driver lacks functions of CUDA 12");
  }
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUresult result = driver.get_device(&device, ordinal);
  if (result == CUDA_SUCCESS) result = driver.retain(&context, device);
  if (result != CUDA_SUCCESS) {
    return absl::UnavailableError(
        absl::StrCat("no context on cuda:", ordinal, ": driver error ", static_cast<int>(result)));
  }
  return context;
}

CudaScope::CudaScope(CUcontext context) {
  GetDriver().get_current(&previous_);
  switched_ = previous_ != context;
  if (switched_) GetDriver().set_current(context);
  cudaThreadExchangeStreamCaptureMode(&mode_);
}

CudaScope::~CudaScope() {
  cudaThreadExchangeStreamCaptureMode(&mode_);
  if (switched_) GetDriver().set_current(previous_);
}

std::optional<AddressRange> FindCudaRange(const void* address) {
  return QueryRange(address, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                    CU_POINTER_ATTRIBUTE_RANGE_SIZE);
}

std::optional<AddressRange> FindCudaMapping(const void* address) {
  return QueryRange(address, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                    CU_POINTER_ATTRIBUTE_MAPPING_SIZE);
}

}  // namespace kvtier::internal
