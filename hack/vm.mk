# The lab in a QEMU machine with cgroup v2 and systemd. docs/lab.md describes it.

VM_IMAGE := $(abspath $(TOOLS))/vm
VM_SOURCES := $(addprefix hack/vm/,build.sh configure.sh fstab lab.service)
# File times would not do: a fresh clone has new ones.
VM_STAMP := $(VM_IMAGE)/built-$(firstword $(shell cat $(VM_SOURCES) | cksum))

# $(call in_vm,COMMAND) quotes the command, so that only the guest's shell reads it.
in_vm = $(LAB_WRAPPER) hack/vm/run.sh $(VM_IMAGE) .lab/vm $(TOOLS_BIN) '$(subst ','\'',$(1))'

$(VM_STAMP):
	@echo "Building the virtual machine from Debian's packages (a few minutes)"
	@rm -rf $(VM_IMAGE)
	@hack/vm/build.sh $(VM_IMAGE)
	@touch $@

.PHONY: demo-vm test-vm
demo-vm: lab-build $(VM_STAMP) ## Run the demo in an emulated machine with cgroup v2
	@$(call build,lab,$(LAB),./test/demo)
	@$(call in_vm,hack/as-root.sh $(LAB)/demo)

test-vm: lab-build $(LAB)/e2e.test $(VM_STAMP) ## Test the lab's cgroup code in that machine, then any lab tests that RUN picks
	@$(go_test) -c -o $(LAB)/machine.test ./test/lab/internal/machine
	@$(call in_vm,hack/as-root.sh $(LAB)/machine.test -test.v && cd test/e2e && ../../hack/as-root.sh ../../$(LAB)/e2e.test \
		-test.v -test.parallel=32 -test.timeout=0 $(TEST_FLAGS) -test.run '$(if $(filter .,$(RUN)),^$$,$(RUN))')
