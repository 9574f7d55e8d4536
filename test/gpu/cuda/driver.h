// The part of the CUDA driver API that the test uses, so that it needs no toolkit.
// Each call has the name that libcuda exports, with its version. Driver 470 has them all.
#include <stddef.h>
#include <stdint.h>

typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
typedef struct { char bytes[16]; } CUuuid;

enum { CUDA_SUCCESS = 0, CU_COMPUTEMODE_DEFAULT = 0, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20 };

// CALLS applies X to the name, parameters and arguments of each call.
#define CALLS(X) \
	X(cuInit, (unsigned int flags), (flags)) \
	X(cuGetErrorName, (CUresult error, const char **name), (error, name)) \
	X(cuDeviceGetCount, (int *count), (count)) \
	X(cuDeviceGet, (CUdevice *device, int ordinal), (device, ordinal)) \
	X(cuDeviceGetUuid_v2, (CUuuid *uuid, CUdevice device), (uuid, device)) \
	X(cuDeviceGetAttribute, (int *value, int attribute, CUdevice device), (value, attribute, device)) \
	X(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), (context, device)) \
	X(cuDevicePrimaryCtxRelease_v2, (CUdevice device), (device)) \
	X(cuCtxSetCurrent, (CUcontext context), (context)) \
	X(cuCtxSynchronize, (void), ()) \
	X(cuModuleLoadData, (CUmodule *module, const void *image), (module, image)) \
	X(cuModuleGetFunction, (CUfunction *function, CUmodule module, const char *name), (function, module, name)) \
	X(cuMemAlloc_v2, (CUdeviceptr *memory, size_t size), (memory, size)) \
	X(cuMemcpyHtoD_v2, (CUdeviceptr to, const void *from, size_t size), (to, from, size)) \
	X(cuMemcpyDtoH_v2, (void *to, CUdeviceptr from, size_t size), (to, from, size)) \
	X(cuLaunchKernel, \
	  (CUfunction function, unsigned int gridX, unsigned int gridY, unsigned int gridZ, unsigned int blockX, \
	   unsigned int blockY, unsigned int blockZ, unsigned int shared, CUstream stream, void **params, void **extra), \
	  (function, gridX, gridY, gridZ, blockX, blockY, blockZ, shared, stream, params, extra))
