//nolint:gocritic // dupSubExpr objects to the 0 == 0 that cgo generates for a pointer to a pointer.
package cuda

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>
#include "driver.h"

// Go cannot call a C function pointer, so each call gets a function that does.
#define DEFINE(name, parameters, arguments) \
	static CUresult (*name##_pointer) parameters; \
	static CUresult name parameters { return name##_pointer arguments; }
CALLS(DEFINE)

// load returns NULL, or else the loader's error.
static const char *load(void) {
	void *library = dlopen("libcuda.so.1", RTLD_NOW);
	if (!library) return dlerror();
#define FIND(name, parameters, arguments) if (!(name##_pointer = dlsym(library, #name))) return dlerror();
	CALLS(FIND)
	return NULL;
}

// launch is in C because the parameters are pointers to pointers, which Go may not pass.
static CUresult launch(CUfunction kernel, unsigned int blocks, unsigned int threads, CUdeviceptr data, uint32_t factor) {
	void *params[] = {&data, &factor};
	return cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, NULL, params, NULL);
}
*/
import "C"

import (
	_ "embed"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"github.com/google/uuid"
)

// The kernel has one thread for each number, and so needs no check of bounds.
const blocks, threadsPerBlock = 4, 256

//go:embed kernel.ptx
var kernelPTX string

// withContext runs work in a context on the one device that CUDA shows this process.
func withContext(deviceUUID string, work func() error) (err error) {
	// A CUDA context is current only for the OS thread that created it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if message := C.load(); message != nil {
		return errors.New(C.GoString(message))
	}
	device, err := findDevice(deviceUUID)
	if err != nil {
		return err
	}
	var mode C.int
	result := C.cuDeviceGetAttribute(&mode, C.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device)
	if err := check("cuDeviceGetAttribute", result); err != nil {
		return err
	}
	if mode != C.CU_COMPUTEMODE_DEFAULT {
		return ErrReserved
	}
	var context C.CUcontext
	if err := check("cuDevicePrimaryCtxRetain", C.cuDevicePrimaryCtxRetain(&context, device)); err != nil {
		return err
	}
	// This frees the context's module and memory too.
	defer func() {
		err = errors.Join(err, check("cuDevicePrimaryCtxRelease", C.cuDevicePrimaryCtxRelease_v2(device)))
	}()
	if err := check("cuCtxSetCurrent", C.cuCtxSetCurrent(context)); err != nil {
		return err
	}
	return work()
}

func allocate(size uint64) error {
	var memory C.CUdeviceptr
	return check("cuMemAlloc", C.cuMemAlloc_v2(&memory, C.size_t(size)))
}

func runKernel() error {
	kernel, err := compileKernel()
	if err != nil {
		return err
	}
	return verify(kernel)
}

func findDevice(want string) (device C.CUdevice, err error) {
	if err := check("cuInit", C.cuInit(0)); err != nil {
		return 0, err
	}
	var count C.int
	if err := check("cuDeviceGetCount", C.cuDeviceGetCount(&count)); err != nil {
		return 0, err
	}
	if count != 1 {
		return 0, fmt.Errorf("CUDA shows %d devices, not one", count)
	}
	if err := check("cuDeviceGet", C.cuDeviceGet(&device, 0)); err != nil {
		return 0, err
	}
	var got uuid.UUID
	if err := check("cuDeviceGetUuid", C.cuDeviceGetUuid_v2((*C.CUuuid)(unsafe.Pointer(&got)), device)); err != nil {
		return 0, err
	}
	// NVML's UUIDs start with GPU- or MIG-, and CUDA's do not.
	if !strings.HasSuffix(want, got.String()) {
		return 0, fmt.Errorf("CUDA shows the device %s, not %s", got, want)
	}
	return device, nil
}

func compileKernel() (kernel C.CUfunction, err error) {
	source, name := C.CString(kernelPTX), C.CString("scale")
	defer C.free(unsafe.Pointer(source))
	defer C.free(unsafe.Pointer(name))
	var module C.CUmodule
	if err := check("cuModuleLoadData", C.cuModuleLoadData(&module, unsafe.Pointer(source))); err != nil {
		return nil, err
	}
	err = check("cuModuleGetFunction", C.cuModuleGetFunction(&kernel, module, name))
	return kernel, err
}

// verify uses random numbers, so that what an earlier run left in memory cannot pass.
func verify(kernel C.CUfunction) error {
	input, factor := make([]uint32, blocks*threadsPerBlock), rand.Uint32()
	for i := range input {
		input[i] = rand.Uint32()
	}
	output := slices.Clone(input)
	if err := scale(kernel, output, factor); err != nil {
		return err
	}
	for i, got := range output {
		if want := input[i]*factor + uint32(i); got != want {
			return fmt.Errorf("thread %d of the kernel computed %d, not %d", i, got, want)
		}
	}
	return nil
}

// scale runs the kernel on the numbers, in place.
func scale(kernel C.CUfunction, numbers []uint32, factor uint32) error {
	host, size := unsafe.Pointer(&numbers[0]), C.size_t(len(numbers))*C.sizeof_uint32_t
	var memory C.CUdeviceptr
	if err := check("cuMemAlloc", C.cuMemAlloc_v2(&memory, size)); err != nil {
		return err
	}
	if err := check("cuMemcpyHtoD", C.cuMemcpyHtoD_v2(memory, host, size)); err != nil {
		return err
	}
	err := check("cuLaunchKernel", C.launch(kernel, blocks, threadsPerBlock, memory, C.uint32_t(factor)))
	if err != nil {
		return err
	}
	// A launch returns at once, and a fault of the kernel shows here.
	if err := check("cuCtxSynchronize", C.cuCtxSynchronize()); err != nil {
		return err
	}
	return check("cuMemcpyDtoH", C.cuMemcpyDtoH_v2(host, memory, size))
}

func check(call string, result C.CUresult) error {
	if result == C.CUDA_SUCCESS {
		return nil
	}
	var name *C.char
	if C.cuGetErrorName(result, &name) != C.CUDA_SUCCESS {
		return fmt.Errorf("%s: error %d", call, result)
	}
	return fmt.Errorf("%s: %s", call, C.GoString(name))
}
