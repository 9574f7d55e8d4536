// A stand-in for libcuda.so.1, with the calls that test/gpu/cuda makes. It keeps the
// rules of NVIDIA's cuda.h, shares no declaration with its caller, and has the
// stand-in libnvidia-ptxjitcompiler run kernels on the CPU.
//
// STANDIN_CUDA_FAULT may be exclusive, full, miscompute or ignore-visible.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define ERRORS(X) \
	X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) \
	X(INVALID_CONTEXT, 201) X(INVALID_PTX, 218) X(JIT_COMPILER_NOT_FOUND, 221) X(INVALID_HANDLE, 400) \
	X(NOT_FOUND, 500) X(ILLEGAL_ADDRESS, 700)
#define CONSTANT(name, code) name = code,
enum { SUCCESS, ERRORS(CONSTANT) };

#define REQUIRE(condition, error) if (!(condition)) return error
#define NEED_INIT REQUIRE(visible, NOT_INITIALIZED)
#define NEED_DEVICE(device) NEED_INIT; REQUIRE((device) >= 0 && (device) < visible, INVALID_DEVICE)
#define NEED_CONTEXT NEED_INIT; REQUIRE(retained && current == &retained, INVALID_CONTEXT)

enum { ATTRIBUTE_COMPUTE_MODE = 20, EXCLUSIVE_PROCESS = 3, MAX_THREADS = 1024, MAX_FILLED = 1 << 20 };

// Device addresses lead nowhere on the host.
static const unsigned long long DEVICE_BASE = 0xdead00000000ULL << 8;
static const char *const uuids[] = {
	"GPU-00000000-0000-4000-8000-00000000000a",
	"GPU-00000000-0000-4000-8000-00000000000b",
	"MIG-00000000-0000-4000-8000-00000000000c",
};

static int visible, first, retained, kernel_fault;
static __thread void *current;
static char *module, *memory;
static size_t memory_size;
static int (*run_thread)(const char *ptx, void **params, unsigned block, unsigned block_size, unsigned thread,
                         char *(*translate)(unsigned long long address, size_t size));

static int fault(const char *name) { return !strcmp(name, getenv("STANDIN_CUDA_FAULT") ?: ""); }

static char *translate(unsigned long long address, size_t size) {
	unsigned long long offset = address - DEVICE_BASE;
	return offset <= memory_size && size <= memory_size - offset && memory ? memory + offset : NULL;
}

int cuGetErrorName(int error, const char **name) {
#define NAME(constant, code) if (error == code) return *name = "CUDA_ERROR_" #constant, SUCCESS;
	ERRORS(NAME)
	return *name = NULL, INVALID_VALUE;
}

int cuInit(unsigned flags) {
	REQUIRE(flags == 0, INVALID_VALUE);
	const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
	if (!wanted || fault("ignore-visible")) return visible = 2, SUCCESS;
	for (first = 0; first < 3; first++)
		if (!strcmp(wanted, uuids[first])) return visible = 1, SUCCESS;
	return NO_DEVICE;
}

int cuDeviceGetCount(int *count) { NEED_INIT; return *count = visible, SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { NEED_DEVICE(ordinal); return *device = ordinal, SUCCESS; }

int cuDeviceGetUuid_v2(unsigned char uuid[16], int device) {
	NEED_DEVICE(device);
	const char *digits = uuids[first + device] + strlen("GPU");
	for (int i = 0; i < 16; i++, digits += 2) sscanf(digits += *digits == '-', "%2hhx", &uuid[i]);
	return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
	NEED_DEVICE(device);
	REQUIRE(attribute == ATTRIBUTE_COMPUTE_MODE, INVALID_VALUE);
	return *value = fault("exclusive") ? EXCLUSIVE_PROCESS : 0, SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
	NEED_DEVICE(device);
	// On hardware this would succeed, and keep a job out.
	if (fault("exclusive")) abort();
	REQUIRE(!fault("full"), OUT_OF_MEMORY);
	return retained++, *context = &retained, SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
	NEED_DEVICE(device);
	REQUIRE(retained, INVALID_CONTEXT);
	return retained--, SUCCESS;
}

int cuCtxSetCurrent(void *context) {
	NEED_INIT;
	REQUIRE(!context || context == &retained, INVALID_CONTEXT);
	return current = context, SUCCESS;
}

int cuModuleLoadData(char **loaded, const char *image) {
	NEED_CONTEXT;
	void *compiler = dlopen("libnvidia-ptxjitcompiler.so.1", RTLD_NOW);
	REQUIRE(compiler && (run_thread = dlsym(compiler, "standinRunThread")), JIT_COMPILER_NOT_FOUND);
	REQUIRE(strstr(image, "\n.version ") && strstr(image, "\n.target ") && strstr(image, "\n.address_size 64"), INVALID_PTX);
	return *loaded = module = strdup(image), SUCCESS;
}

int cuModuleGetFunction(const char **function, const char *in, const char *name) {
	NEED_CONTEXT;
	REQUIRE(in && in == module, INVALID_HANDLE);
	char entry[128];
	snprintf(entry, sizeof entry, ".entry %s(", name);
	return (*function = strstr(module, entry)) ? SUCCESS : NOT_FOUND;
}

// list_process tells the stand-in NVML of this process, as processes.c describes. The file stays open.
static int list_process(size_t size) {
	char path[sizeof PROCESSES_DIR + 16];
	snprintf(path, sizeof path, "%s/%d", PROCESSES_DIR, getpid());
	FILE *file = fopen(path, "we");
	return file && flock(fileno(file), LOCK_EX) == 0 &&
	       fprintf(file, "%s %zu\n", uuids[first], size + CONTEXT_BYTES) > 0 && fflush(file) == 0;
}

// There is room for one allocation, which is not cleared. Most of a large one stays untouched, to cost the host nothing.
int cuMemAlloc_v2(unsigned long long *address, size_t size) {
	NEED_CONTEXT;
	REQUIRE(size, INVALID_VALUE);
	REQUIRE(!memory && (memory = malloc(size)) && list_process(size), OUT_OF_MEMORY);
	memory_size = size;
	memset(memory, 0xa5, size < MAX_FILLED ? size : MAX_FILLED);
	return *address = DEVICE_BASE, SUCCESS;
}

int cuMemcpyHtoD_v2(unsigned long long to, const void *from, size_t size) {
	NEED_CONTEXT;
	REQUIRE(translate(to, size), INVALID_VALUE);
	return memcpy(translate(to, size), from, size), kernel_fault;
}

int cuMemcpyDtoH_v2(void *to, unsigned long long from, size_t size) {
	NEED_CONTEXT;
	REQUIRE(translate(from, size), INVALID_VALUE);
	return memcpy(to, translate(from, size), size), kernel_fault;
}

// As on a GPU, a fault of the kernel is reported by later calls. Grids have one dimension.
int cuLaunchKernel(const char *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **params, void **extra) {
	NEED_CONTEXT;
	REQUIRE(module && function >= module && function < module + strlen(module) && !stream, INVALID_HANDLE);
	REQUIRE(blocks && threads && threads <= MAX_THREADS && params && !extra, INVALID_VALUE);
	REQUIRE(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1, INVALID_VALUE);
	for (unsigned i = 0; i < blocks * threads && !kernel_fault; i++)
		kernel_fault = run_thread(function, params, i / threads, threads, i % threads, translate);
	if (fault("miscompute")) memory[memory_size - 1] ^= 1;
	return SUCCESS;
}

int cuCtxSynchronize(void) { NEED_CONTEXT; return kernel_fault; }
