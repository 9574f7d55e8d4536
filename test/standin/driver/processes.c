
// This continues nvml.c, with the memory that processes have taken through the stand-in libcuda.
//
// Each of them has a file in the driver root's folder processes, named by its PID, with
// the GPU's UUID and a size. It keeps the file locked, so the memory is free once it ends.
#include <dirent.h>
#include <stdlib.h>
#include <sys/file.h>

enum { MAX_PROCESSES = 64 };
static const unsigned long long TOTAL_BYTES = 40ULL << 30;

static unsigned int find_processes(const struct nvmlDevice_st *device, nvmlProcessInfo_v2_t found[MAX_PROCESSES]) {
	char folder[PATH_MAX], path[2 * PATH_MAX], uuid[64];
	unsigned int count = 0;
	unsigned long long bytes;
	DIR *dir = in_root("processes", folder) ? opendir(folder) : NULL;
	if (!dir) return 0;
	for (struct dirent *entry; count < MAX_PROCESSES && (entry = readdir(dir));) {
		snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
		FILE *file = fopen(path, "re");
		if (!file) continue;
		if (fscanf(file, "%63s %llu", uuid, &bytes) == 2 && strcmp(uuid, device->uuid) == 0 &&
		    flock(fileno(file), LOCK_SH | LOCK_NB) != 0)
			found[count++] = (nvmlProcessInfo_v2_t){atoi(entry->d_name), bytes, UINT_MAX, UINT_MAX};
		fclose(file);
	}
	closedir(dir);
	return count;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t d, unsigned int *count, nvmlProcessInfo_v2_t *out) {
	if (users <= 0) return NVML_ERROR_UNINITIALIZED;
	nvmlProcessInfo_v2_t found[MAX_PROCESSES];
	unsigned int room = *count;
	if ((*count = find_processes(d.handle, found)) > room) return NVML_ERROR_INSUFFICIENT_SIZE;
	memcpy(out, found, *count * sizeof *out);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t d, nvmlMemory_t *out) {
	nvmlProcessInfo_v2_t found[MAX_PROCESSES];
	unsigned long long used = 0;
	for (unsigned int i = find_processes(d.handle, found); i > 0; i--) used += found[i - 1].usedGpuMemory;
	ANSWER(out, ((nvmlMemory_t){.total = TOTAL_BYTES, .used = used, .free = TOTAL_BYTES - used}));
}
