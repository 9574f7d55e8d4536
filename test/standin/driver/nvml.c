// A stand-in for libnvidia-ml.so.1: two A100s joined by an NVLink bridge.
//
// Like an old driver it lacks the newer calls, so a caller that does not look
// them up first is killed by the dynamic loader. The MIG calls exist only when
// WITH_MIG is defined, and GPU 1 then holds one instance.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

// This is for dladdr alone. _GNU_SOURCE would also bind fscanf and its like to
// glibc 2.38, and the library must load in an image older than this machine.
#define __USE_GNU
#include <dlfcn.h>

#include "nvml.h"

enum { GPUS = 2, LINKS = 12, MIG_PARENT = 1, GPU_INSTANCE = 2, PROFILE_3G = 9 };

struct nvmlDevice_st {
	const char *uuid;
	unsigned int index, minor, bus;
};

// The minors are the reverse of the indexes, to catch code that mixes them up.
static struct nvmlDevice_st devices[] = {
	{"GPU-00000000-0000-4000-8000-00000000000a", 0, 1, 0xfa},
	{"GPU-00000000-0000-4000-8000-00000000000b", 1, 0, 0xfb},
	{"MIG-00000000-0000-4000-8000-00000000000c", 0, 0, 0xfb},
};
static struct nvmlDevice_st *const mig = &devices[GPUS];
static int users;

// in_root gives the path of a file in the driver root. Like the kernel module that
// those files stand for, it is found wherever the library lies.
static int in_root(const char *name, char path[PATH_MAX]) {
	Dl_info self;
	char root[PATH_MAX / 2], *slash;
	dladdr(devices, &self);
	snprintf(root, sizeof root, "%s", self.dli_fname);
	do {
		if (!(slash = strrchr(root, '/'))) return 0;
		*slash = 0;
		snprintf(path, PATH_MAX, "%s/module-version", root);
	} while (access(path, F_OK) != 0);
	return snprintf(path, PATH_MAX, "%s/%s", root, name) < PATH_MAX;
}

// take reads a word from a file in the driver root.
static int take(const char *name, char word[32], int remove) {
	char path[PATH_MAX];
	FILE *file = in_root(name, path) ? fopen(path, "r") : NULL;
	if (!file) return 0;
	int found = fscanf(file, "%31s", word) == 1;
	fclose(file);
	if (found && remove) unlink(path);
	return found;
}

static nvmlReturn_t text(char *out, unsigned int size, const char *value) {
	return snprintf(out, size, "%s", value) < (int)size ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static nvmlReturn_t locate(const struct nvmlDevice_st *device, nvmlPciInfo_t *pci) {
	*pci = (nvmlPciInfo_t){.bus = device->bus, .pciDeviceId = 0x20f110de};
	snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", device->bus);
	return NVML_SUCCESS;
}

#define ANSWER(out, value) return users > 0 ? (*(out) = (value), NVML_SUCCESS) : NVML_ERROR_UNINITIALIZED

nvmlReturn_t nvmlInit_v2(void) {
	char module[32];
	if (!take("module-version", module, 0)) return NVML_ERROR_DRIVER_NOT_LOADED;
	if (strcmp(module, DRIVER_VERSION) != 0) return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
	users++;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) { ANSWER(&users, users - 1); }

const char *nvmlErrorString(nvmlReturn_t code) {
	static __thread char message[32];
	snprintf(message, sizeof message, "stand-in error %d", code);
	return message;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned int size) { return text(out, size, DRIVER_VERSION); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out) { ANSWER(out, 11040); }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *out) { ANSWER(out, GPUS); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *out) {
	if (index >= GPUS) return NVML_ERROR_INVALID_ARGUMENT;
	ANSWER(&out->handle, &devices[index]);
}

// As NVML does, this fails for every GPU once the driver root's file lost names any.
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *out) {
	char lost[32];
	if (take("lost", lost, 0)) return NVML_ERROR_GPU_IS_LOST;
	for (struct nvmlDevice_st *device = devices; device <= mig; device++)
		if (strcmp(device->uuid, uuid) == 0) ANSWER(&out->handle, device);
	return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t d, char *out, unsigned int size) { return text(out, size, d.handle->uuid); }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t d, char *out, unsigned int size) { return text(out, size, "NVIDIA A100-PCIE-40GB"); }
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t d, unsigned int *out) { ANSWER(out, d.handle->index); }
nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t d, unsigned int *out) { ANSWER(out, d.handle->minor); }
nvmlReturn_t nvmlDeviceGetBrand(nvmlDevice_t d, nvmlBrandType_t *out) { ANSWER(out, NVML_BRAND_NVIDIA); }
nvmlReturn_t nvmlDeviceGetArchitecture(nvmlDevice_t d, nvmlDeviceArchitecture_t *out) { ANSWER(out, NVML_DEVICE_ARCH_AMPERE); }
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *out) { return locate(d.handle, out); }
nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t d, unsigned int *out) { ANSWER(out, d.handle == mig); }

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t d, int *major, int *minor) {
	*minor = 0;
	ANSWER(major, 8);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t d, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
                                         unsigned long long *out) {
	ANSWER(out, 0);
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuTopologyLevel_t *out) {
	ANSWER(out, NVML_TOPOLOGY_HOSTBRIDGE);
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t d, unsigned int link, nvmlEnableState_t *out) {
	if (link >= LINKS) return NVML_ERROR_INVALID_ARGUMENT;
	ANSWER(out, NVML_FEATURE_ENABLED);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t d, unsigned int link, nvmlPciInfo_t *out) {
	return locate(&devices[1 - d.handle->index], out);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) { ANSWER(&out->handle, (struct nvmlEventSet_st *)devices); }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t d, unsigned long long *out) { ANSWER(out, nvmlEventTypeXidCriticalError); }

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t d, unsigned long long types, nvmlEventSet_t set) {
	return types == nvmlEventTypeXidCriticalError ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

// A number in the driver root's file xid is raised on GPU 1.
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned int milliseconds) {
	char xid[32];
	if (!take("xid", xid, 1)) {
		usleep(milliseconds * 1000);
		return NVML_ERROR_TIMEOUT;
	}
	*out = (nvmlEventData_t){
		.device = {&devices[1]}, .eventType = nvmlEventTypeXidCriticalError,
		.gpuInstanceId = UINT_MAX, .computeInstanceId = UINT_MAX,
	};
	return sscanf(xid, "%llu", &out->eventData) == 1 ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

#ifdef WITH_MIG
nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t d, unsigned int *current, unsigned int *pending) {
	*pending = d.handle->index == MIG_PARENT;
	ANSWER(current, *pending);
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t d, unsigned int kind, nvmlGpuInstanceProfileInfo_t *out) {
	if (kind != NVML_GPU_INSTANCE_PROFILE_3_SLICE) return NVML_ERROR_NOT_SUPPORTED;
	ANSWER(out, ((nvmlGpuInstanceProfileInfo_t){
		.id = PROFILE_3G, .sliceCount = 3, .instanceCount = 2, .multiprocessorCount = 42, .memorySizeMB = 19968}));
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t d, unsigned int profile,
                                                           nvmlGpuInstancePlacement_t *out, unsigned int *count) {
	for (unsigned int i = 0; out && i < 2; i++) out[i] = (nvmlGpuInstancePlacement_t){.start = 4 * i, .size = 4};
	ANSWER(count, 2);
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t d, unsigned int profile,
                                                      const nvmlGpuInstancePlacement_t *at, nvmlGpuInstance_t *out) {
	return NVML_ERROR_NO_PERMISSION;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t d, unsigned int index, nvmlDevice_t *out) {
	if (d.handle->index != MIG_PARENT || index != 0) return NVML_ERROR_NOT_FOUND;
	ANSWER(&out->handle, mig);
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t d, nvmlDeviceAttributes_t *out) {
	ANSWER(out, ((nvmlDeviceAttributes_t){
		.gpuInstanceSliceCount = 3, .computeInstanceSliceCount = 3, .multiprocessorCount = 42, .memorySizeMB = 19968}));
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t instance, nvmlGpuInstanceInfo_t *out) {
	ANSWER(out, ((nvmlGpuInstanceInfo_t){
		.device = {&devices[MIG_PARENT]}, .id = GPU_INSTANCE, .profileId = PROFILE_3G, .placement = {4, 4}}));
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t instance, unsigned int kind, unsigned int engines,
                                                          nvmlComputeInstanceProfileInfo_t *out) {
	if (kind != NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE) return NVML_ERROR_NOT_SUPPORTED;
	ANSWER(out, ((nvmlComputeInstanceProfileInfo_t){.id = kind, .sliceCount = 3, .instanceCount = 1}));
}

nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t instance, nvmlComputeInstanceInfo_t *out) {
	ANSWER(out, (nvmlComputeInstanceInfo_t){.profileId = NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE});
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t d, unsigned int *out) { ANSWER(out, 7); }
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t d, unsigned int *out) { ANSWER(out, GPU_INSTANCE); }
nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t d, unsigned int *out) { ANSWER(out, 0); }
nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t d, nvmlDevice_t *out) { ANSWER(&out->handle, &devices[MIG_PARENT]); }
nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t d, unsigned int id, nvmlGpuInstance_t *out) { ANSWER(&out->handle, (void *)mig); }
nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t i, unsigned int id, nvmlComputeInstance_t *out) { ANSWER(&out->handle, (void *)mig); }
#endif
