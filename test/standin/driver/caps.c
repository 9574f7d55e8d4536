// The calls with which R615 caps a cgroup's GPU memory. This follows nvml.c in one unit.
//
// Each cap is a line of the driver root's file caps: the GPU, the cgroup, the soft and the
// hard limit, and the name of a process that was in the cgroup then. Nothing is enforced.
#include <linux/magic.h>
#include <sys/statfs.h>

static FILE *open_caps(const char *mode) {
	char path[PATH_MAX];
	return in_root("caps", path) ? fopen(path, mode) : NULL;
}

static nvmlReturn_t check_cap(nvmlDevice_t d, const char *cgroup) {
	struct statfs mount;
	char word[32];
	if (users <= 0) return NVML_ERROR_UNINITIALIZED;
	if (d.handle == mig || take("refuse-caps", word, 0)) return NVML_ERROR_NOT_SUPPORTED;
	if (statfs(cgroup, &mount) != 0 || mount.f_type != CGROUP2_SUPER_MAGIC) return NVML_ERROR_OPERATING_SYSTEM;
	return NVML_SUCCESS;
}

static void first_process(const char *cgroup, char name[32]) {
	char path[PATH_MAX];
	int pid = 0;
	snprintf(path, sizeof path, "%s/cgroup.procs", cgroup);
	FILE *file = fopen(path, "r");
	if (file && fscanf(file, "%d", &pid) != 1) pid = 0;
	if (file) fclose(file);
	snprintf(path, sizeof path, "/proc/%d/comm", pid);
	file = fopen(path, "r");
	if (!file || fscanf(file, "%31s", name) != 1) strcpy(name, "-");
	if (file) fclose(file);
}

nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t d, nvmlSetMemoryLimits_v1_t *limits) {
	nvmlReturn_t code = check_cap(d, limits->nameSpace);
	if (code != NVML_SUCCESS) return code;
	if (geteuid() != 0) return NVML_ERROR_NO_PERMISSION;
	int too_large = limits->hardLimit > 40ULL << 30 && limits->hardLimit != NVML_DEVICE_MEMORY_LIMIT_MAX;
	if (too_large || limits->softLimit > limits->hardLimit) return NVML_ERROR_INVALID_ARGUMENT;
	char process[32];
	first_process(limits->nameSpace, process);
	FILE *file = open_caps("a");
	if (!file) return NVML_ERROR_UNKNOWN;
	fprintf(file, "%s %s %llu %llu %s\n", d.handle->uuid, limits->nameSpace, limits->softLimit, limits->hardLimit, process);
	fclose(file);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryLimits_v1(nvmlDevice_t d, nvmlGetMemoryLimits_v1_t *limits) {
	nvmlReturn_t code = check_cap(d, limits->nameSpace);
	if (code != NVML_SUCCESS) return code;
	code = NVML_ERROR_NOT_FOUND;
	char uuid[64], cgroup[1024];
	unsigned long long soft, hard;
	FILE *file = open_caps("r");
	while (file && fscanf(file, "%63s %1023s %llu %llu %*s", uuid, cgroup, &soft, &hard) == 4) {
		if (strcmp(uuid, d.handle->uuid) != 0 || strcmp(cgroup, limits->nameSpace) != 0) continue;
		limits->softLimit = soft, limits->hardLimit = hard, limits->currentUsed = 0;
		code = NVML_SUCCESS;
	}
	if (file) fclose(file);
	return code;
}
