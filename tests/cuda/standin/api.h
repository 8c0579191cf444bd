// The part of NVIDIA's binary interface that the stand-in offers, and its own controls.
#pragma once

#include <cstddef>
#include <cstdint>

using Address = uint64_t;
// Handles are never used twice, so a stale one is always recognised.
using Handle = uint64_t;

enum Status : int {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_PTX = 218,
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_NOT_SUPPORTED = 801,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901,
    CUBLAS_STATUS_SUCCESS = 0,
    CUBLAS_STATUS_NOT_INITIALIZED = 1,
    CUBLAS_STATUS_EXECUTION_FAILED = 13,
};

constexpr int ATTRIBUTE_MULTIPROCESSORS = 16;
constexpr int ATTRIBUTE_CAPABILITY_MAJOR = 75;
constexpr int ATTRIBUTE_CAPABILITY_MINOR = 76;
constexpr int ATTRIBUTE_VIRTUAL_MEMORY = 102;
constexpr int ATTRIBUTE_EXPORTS_DESCRIPTORS = 103;
constexpr int FUNCTION_MOST_DYNAMIC_BYTES = 8;
constexpr unsigned char PORT_PROGRAMMATIC = 1, EDGE_PROGRAMMATIC = 1;
constexpr unsigned STREAM_NON_BLOCKING = 1;
constexpr int CAPTURE_GLOBAL = 0;
constexpr int CAPTURE_THREAD_LOCAL = 1;
constexpr int MEMORY_HOST = 1;
constexpr int MEMORY_DEVICE = 2;
constexpr int LOCATION_DEVICE = 1;
constexpr int ALLOCATION_PINNED = 1;
constexpr int HANDLE_DESCRIPTOR = 1;
constexpr int ACCESS_READ = 1;
constexpr int ACCESS_READ_WRITE = 3;
constexpr size_t GRANULE = size_t{2} << 20;

struct Location {
    int type;
    int id;
};

struct AllocationProperties {
    int type;
    int handle_types;
    Location location;
    void* windows_metadata;
    uint64_t flags;
};

struct AccessDescription {
    Location location;
    int flags;
};

// CUDA_KERNEL_NODE_PARAMS_v2
struct KernelNode {
    Handle function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra;
    Handle library_kernel, context;
};

// The source's or the target's half of a CUDA_MEMCPY3D.
struct CopyEnd {
    size_t x, y, z, level;
    int memory;
    void* host;
    Address device;
    Handle array;
    void* reserved;
    size_t pitch, height;
};

struct CopyNode {
    CopyEnd from, to;
    size_t width, height, depth;
};

// CUgraphEdgeData
struct Edge {
    unsigned char from_port, to_port, type, reserved[5];
};

extern "C" {
Status cuInit(unsigned flags);
Status cuDriverGetVersion(int* version);
Status cuGetErrorName(int error, const char** name);
Status cuDeviceGetCount(int* count);
Status cuDeviceGet(int* device, int ordinal);
Status cuDeviceGetName(char* name, int length, int device);
Status cuDeviceGetUuid_v2(char* uuid, int device);
Status cuDeviceTotalMem_v2(size_t* bytes, int device);
Status cuDeviceGetAttribute(int* value, int attribute, int device);

Status cuDevicePrimaryCtxRetain(Handle* context, int device);
Status cuDevicePrimaryCtxRelease_v2(int device);
Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active);
Status cuCtxPushCurrent_v2(Handle context);
Status cuCtxPopCurrent_v2(Handle* context);
Status cuCtxGetCurrent(Handle* context);
Status cuCtxSynchronize();

Status cuModuleLoadData(Handle* module, const void* image);
Status cuModuleGetFunction(Handle* function, Handle module, const char* name);
Status cuFuncSetAttribute(Handle function, int attribute, int value);
Status cuModuleUnload(Handle module);
Status cuLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Handle stream, void** parameters, void** extra);

Status cuStreamCreate(Handle* stream, unsigned flags);
Status cuStreamDestroy_v2(Handle stream);
Status cuStreamSynchronize(Handle stream);
Status cuStreamQuery(Handle stream);
Status cuStreamWaitEvent(Handle stream, Handle event, unsigned flags);
Status cuEventCreate(Handle* event, unsigned flags);
Status cuEventRecord(Handle event, Handle stream);
Status cuEventSynchronize(Handle event);
Status cuEventDestroy_v2(Handle event);

Status cuThreadExchangeStreamCaptureMode(int* mode);
Status cuStreamBeginCapture_v2(Handle stream, int mode);
Status cuStreamEndCapture(Handle stream, Handle* graph);
Status cuGraphCreate(Handle* graph, unsigned flags);
Status cuGraphAddKernelNode_v2(Handle* node, Handle graph, const Handle* dependencies, size_t count,
                               const KernelNode* kernel);
Status cuGraphAddMemcpyNode(Handle* node, Handle graph, const Handle* dependencies, size_t count,
                            const CopyNode* copy, Handle context);
Status cuGraphAddDependencies_v2(Handle graph, const Handle* from, const Handle* to,
                                 const Edge* edges, size_t count);
Status cuGraphInstantiateWithFlags(Handle* exec, Handle graph, uint64_t flags);
Status cuGraphExecKernelNodeSetParams_v2(Handle exec, Handle node, const KernelNode* kernel);
Status cuGraphExecMemcpyNodeSetParams(Handle exec, Handle node, const CopyNode* copy,
                                      Handle context);
Status cuGraphLaunch(Handle exec, Handle stream);
Status cuGraphDestroy(Handle graph);
Status cuGraphExecDestroy(Handle exec);

Status cuMemGetInfo_v2(size_t* free, size_t* total);
Status cuMemAlloc_v2(Address* address, size_t size);
Status cuMemFree_v2(Address address);
Status cuMemHostAlloc(void** pointer, size_t size, unsigned flags);
Status cuMemFreeHost(void* pointer);

Status cuMemGetAllocationGranularity(size_t* size, const AllocationProperties* properties,
                                     int option);
Status cuMemAddressReserve(Address* address, size_t size, size_t alignment, Address hint,
                           uint64_t flags);
Status cuMemAddressFree(Address address, size_t size);
Status cuMemCreate(Handle* memory, size_t size, const AllocationProperties* properties,
                   uint64_t flags);
Status cuMemExportToShareableHandle(int* descriptor, Handle memory, int type, uint64_t flags);
Status cuMemImportFromShareableHandle(Handle* memory, void* descriptor, int type);
Status cuMemRelease(Handle memory);
Status cuMemMap(Address address, size_t size, size_t offset, Handle memory, uint64_t flags);
Status cuMemUnmap(Address address, size_t size);
Status cuMemSetAccess(Address address, size_t size, const AccessDescription* access, size_t count);

Status cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t size, Handle stream);
Status cuMemcpyDtoHAsync_v2(void* to, Address from, size_t size, Handle stream);
Status cuMemcpyDtoDAsync_v2(Address to, Address from, size_t size, Handle stream);
Status cuMemcpyHtoD_v2(Address to, const void* from, size_t size);
Status cuMemcpyDtoH_v2(void* to, Address from, size_t size);
Status cuMemsetD8Async(Address to, unsigned char value, size_t size, Handle stream);

Status cublasCreate_v2(Handle* blas);
Status cublasDestroy_v2(Handle blas);
Status cublasGetVersion_v2(Handle blas, int* version);
Status cublasSetStream_v2(Handle blas, Handle stream);
Status cublasSetWorkspace_v2(Handle blas, Address workspace, size_t size);
Status cublasSgemmStridedBatched(Handle blas, int transpose_a, int transpose_b, int m, int n, int k,
                                 const float* alpha, Address a, int lda, int64_t stride_a,
                                 Address b, int ldb, int64_t stride_b, const float* beta, Address c,
                                 int ldc, int64_t stride_c, int batches);

int64_t standin_count(const char* what, int device);
void standin_set(const char* what, int64_t value);
void standin_fail(const char* function_or_null, int64_t skip, int64_t times, int code);
const char* standin_last_failed();
void standin_allow_capture();
}
