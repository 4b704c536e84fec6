// A stand-in for NVIDIA's libraries, with two devices shaped like an A100. It keeps memory and
// makes copies, computes nothing, and records what it is asked for. library.py adds the functions
// that only have to succeed.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <search.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { DEVICES = 2, MULTIPROCESSORS = 108, PAGE = 4096, SHARED_BYTES = 163 * 1024 };
static const size_t MEMORY = (size_t)40 << 30;
static _Thread_local int current_device;

// ---- The record: a line for each event, which stdio keeps whole among threads.

static FILE *journal;
size_t dry_true_bytes; // A download of at most this many bytes reads as ones.

void dry_record_into(const char *path) {
  if (journal) fclose(journal);
  journal = path ? fopen(path, "w") : NULL;
}

void dry_record(const char *kind, const char *name, const void *stream, size_t a, size_t b,
                size_t c) {
  if (!journal) return;
  fprintf(journal, "%s\t%s\t%d\t%zu\t%zu\t%zu\t%zu\n", kind, name, current_device, (size_t)stream,
          a, b, c);
}

static cudaError_t note(const char *kind, const char *name, const void *stream, size_t bytes) {
  dry_record(kind, name, stream, bytes, 0, 0);
  return cudaSuccess;
}

// ---- Devices

static cudaError_t answer(int *slot, int value) {
  *slot = value;
  return cudaSuccess;
}

static const struct cudaDeviceProp A100 = {
    .name = "Dry run",
    .major = 8,
    .multiProcessorCount = MULTIPROCESSORS,
    .totalGlobalMem = MEMORY,
    .l2CacheSize = 40 * 1024 * 1024,
    .warpSize = 32,
    .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
    .maxThreadsDim = {1024, 1024, 64},
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .regsPerBlock = 64 * 1024,
    .regsPerMultiprocessor = 64 * 1024,
    .sharedMemPerBlock = 48 * 1024,
    .sharedMemPerBlockOptin = SHARED_BYTES,
    .sharedMemPerMultiprocessor = SHARED_BYTES + 1024,
};

cudaError_t cudaGetDeviceCount(int *count) { return answer(count, DEVICES); }
cudaError_t cudaGetDevice(int *device) { return answer(device, current_device); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaSetDevice(int device) {
  return device < 0 || device >= DEVICES ? cudaErrorInvalidDevice : answer(&current_device, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = A100;
  return device < 0 || device >= DEVICES ? cudaErrorInvalidDevice : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  static const int known[cudaDevAttrMax] = {
      [cudaDevAttrComputeCapabilityMajor] = 8,
      [cudaDevAttrMultiProcessorCount] = MULTIPROCESSORS,
      [cudaDevAttrWarpSize] = 32,
      [cudaDevAttrMaxGridDimX] = INT32_MAX,
      [cudaDevAttrMaxGridDimY] = UINT16_MAX,
      [cudaDevAttrMaxGridDimZ] = UINT16_MAX,
      [cudaDevAttrMaxThreadsPerBlock] = 1024,
      [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
      [cudaDevAttrMaxSharedMemoryPerBlock] = 48 * 1024,
      [cudaDevAttrMaxSharedMemoryPerBlockOptin] = SHARED_BYTES,
      [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = SHARED_BYTES + 1024,
  };
  return answer(value, attribute < cudaDevAttrMax ? known[attribute] : 0);
}

// The driver's own interface, whose CUresult and CUdevice are integers.
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
int cuDeviceGetCount(int *count) { return answer(count, DEVICES); }
int cuDeviceGet(int *device, int index) { return answer(device, index); }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}
int cuDeviceGetName(char *name, int room, int device) {
  return snprintf(name, room, "%s", A100.name) < 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) {
  *bytes = MEMORY;
  return 0;
}

// ---- Memory. Device addresses lie in a range that the host may not touch, so that it crashes
// where it would with a GPU. Their contents lie one range further on.

static const size_t PER_DEVICE = (size_t)1 << 39, RANGE = DEVICES * PER_DEVICE;
static char *addresses;
static atomic_size_t handed_out[DEVICES], live[DEVICES];

__attribute__((constructor)) static void reserve_addresses(void) {
  addresses = mmap(NULL, 2 * RANGE, PROT_NONE, MAP_ANONYMOUS | MAP_PRIVATE | MAP_NORESERVE, -1, 0);
  if (addresses == MAP_FAILED || mprotect(addresses + RANGE, RANGE, PROT_READ | PROT_WRITE)) {
    perror("The dry run cannot reserve its addresses");
    abort();
  }
}

// The device that a pointer belongs to, or -1 for the host.
static int owner(const void *pointer) {
  size_t offset = (uintptr_t)pointer - (uintptr_t)addresses;
  return offset < RANGE ? (int)(offset / PER_DEVICE) : -1;
}

static char *contents(const void *pointer) {
  return (char *)pointer + (owner(pointer) < 0 ? 0 : RANGE);
}

// A block's size is kept in the page before it. Addresses are never reused.
static size_t *size_of(void *block) { return (size_t *)(contents(block) - PAGE); }

cudaError_t cudaMalloc(void **block, size_t bytes) {
  if (bytes > MEMORY - live[current_device]) return cudaErrorMemoryAllocation;
  size_t offset = atomic_fetch_add(&handed_out[current_device], (bytes / PAGE + 2) * PAGE);
  if (offset + bytes + PAGE >= PER_DEVICE) return cudaErrorMemoryAllocation;
  *block = addresses + current_device * PER_DEVICE + offset + PAGE;
  *size_of(*block) = bytes;
  live[current_device] += bytes;
  return note("allocate", "device", NULL, bytes);
}

cudaError_t cudaFree(void *block) {
  if (owner(block) < 0) return block ? cudaErrorInvalidValue : cudaSuccess;
  size_t bytes = *size_of(block);
  live[owner(block)] -= bytes;
  madvise(size_of(block), PAGE + bytes, MADV_DONTNEED);
  return note("free", "device", NULL, bytes);
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
  *total = MEMORY;
  *unused = MEMORY - live[current_device];
  return cudaSuccess;
}
int cuMemGetInfo_v2(size_t *unused, size_t *total) { return cudaMemGetInfo(unused, total); }

cudaError_t cudaHostAlloc(void **block, size_t bytes, unsigned flags) {
  *block = aligned_alloc(PAGE, (bytes / PAGE + 1) * PAGE);
  return *block ? note("pin", "host", NULL, bytes) : cudaErrorMemoryAllocation;
}
cudaError_t cudaMallocHost(void **block, size_t bytes) { return cudaHostAlloc(block, bytes, 0); }

cudaError_t cudaFreeHost(void *block) {
  free(block);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  memset(found, 0, sizeof *found);
  found->device = owner(pointer);
  found->type = found->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void *target, size_t target_pitch, const void *source,
                              size_t source_pitch, size_t width, size_t rows,
                              enum cudaMemcpyKind claimed, cudaStream_t stream) {
  static const char *const directions[2][2] = {{"host", "upload"}, {"download", "device"}};
  int from_device = owner(source) >= 0, to_device = owner(target) >= 0;
  for (size_t i = 0; i < rows; i++)
    memmove(contents(target) + i * target_pitch, contents(source) + i * source_pitch, width);
  if (from_device && !to_device && rows == 1 && width <= dry_true_bytes) memset(target, 1, width);
  return note("copy", directions[from_device][to_device], stream, width * rows);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes,
                            enum cudaMemcpyKind claimed, cudaStream_t stream) {
  return cudaMemcpy2DAsync(target, bytes, source, bytes, bytes, 1, claimed, stream);
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes,
                       enum cudaMemcpyKind claimed) {
  return cudaMemcpyAsync(target, source, bytes, claimed, NULL);
}

cudaError_t cudaMemset2DAsync(void *target, size_t pitch, int value, size_t width, size_t rows,
                              cudaStream_t stream) {
  for (size_t i = 0; i < rows; i++) memset(contents(target) + i * pitch, value, width);
  return note("fill", "device", stream, width * rows);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(target, bytes, value, bytes, 1, stream);
}

cudaError_t cudaMemset(void *target, int value, size_t bytes) {
  return cudaMemsetAsync(target, value, bytes, NULL);
}

// ---- Kernels. As a library loads, nvcc's code tells the runtime each one's address and name.

typedef struct {
  const void *address;
  const char *name;
} Kernel;
static void *kernels; // A tree of <search.h>.

static int by_address(const void *left, const void *right) {
  const void *a = ((const Kernel *)left)->address, *b = ((const Kernel *)right)->address;
  return (a > b) - (a < b);
}

void **__cudaRegisterFatBinary(void *code) {
  static void *module;
  return &module;
}

void __cudaRegisterFunction(void **module, const void *address, const char *symbol,
                            const char *name) {
  Kernel *kernel = malloc(sizeof *kernel);
  *kernel = (Kernel){address, name};
  *(Kernel **)tsearch(kernel, &kernels, by_address) = kernel; // A reloaded library takes over.
}

cudaError_t __cudaGetKernel(const void **handle, const void *address) {
  *handle = address;
  return cudaSuccess;
}

static _Thread_local cudaLaunchConfig_t pending; // The <<<...>>> of the launch under way.

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pending = (cudaLaunchConfig_t){
      .gridDim = grid, .blockDim = block, .dynamicSmemBytes = shared, .stream = stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared,
                                       cudaStream_t *stream) {
  *grid = pending.gridDim;
  *block = pending.blockDim;
  *shared = pending.dynamicSmemBytes;
  *stream = pending.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *address, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  Kernel **known = tfind(&(Kernel){.address = address}, &kernels, by_address);
  dry_record("launch", known ? (*known)->name : "unregistered", stream, grid.x, grid.y, grid.z);
  return cudaSuccess;
}
extern __typeof__(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));
extern __typeof__(cudaLaunchKernel) cudaLaunchCooperativeKernel
    __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *address,
                                void **arguments) {
  return cudaLaunchKernel(address, how->gridDim, how->blockDim, arguments, 0, how->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *address) {
  *found = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = A100.maxThreadsPerBlock, .ptxVersion = 80, .binaryVersion = 80};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *address, int threads, size_t shared, unsigned flags) {
  return answer(blocks, 2);
}

// ---- Streams, events and graphs. Work is done when it is asked for, so none holds any state.

int dry_new_handle(void *slot) {
  static atomic_size_t made;
  *(void **)slot = (void *)(16 * ++made); // Small numbers name CUDA's default streams.
  return 0;
}

cudaError_t cudaDeviceSynchronize(void) { return note("wait", "device", NULL, 0); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return note("wait", "stream", stream, 0); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return note("wait", "event", NULL, 0); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t callback, void *argument) {
  callback(argument);
  return cudaSuccess;
}

static _Thread_local enum cudaStreamCaptureStatus capturing;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  capturing = cudaStreamCaptureStatusActive;
  return note("graph", "capture", stream, 0);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capturing = cudaStreamCaptureStatusNone;
  return dry_new_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capturing;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return note("graph", "replay", stream, 0);
}

// ---- cuDNN

size_t cudnnGetVersion(void) { return 91500; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }

int cudnnGetReductionWorkspaceSize(void *handle, void *how, void *in, void *out, size_t *bytes) {
  *bytes = PAGE;
  return 0;
}
extern __typeof__(cudnnGetReductionWorkspaceSize) cudnnGetReductionIndicesSize
    __attribute__((alias("cudnnGetReductionWorkspaceSize")));
