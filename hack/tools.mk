# The programs that the lab and the generators need, built from the versions in
# go.mod and hack/*/go.mod.

TOOLS ?= .tools
TOOLS_BIN := $(abspath $(TOOLS))/bin

KUBERNETES_TOOLS := kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl
CONTAINERD_TOOLS := containerd containerd-shim-runc-v2 ctr
NVIDIA_TOOLS := nvidia-cdi-hook nvidia-container-runtime
RUNTIME_TOOLS := $(CONTAINERD_TOOLS) old-containerd ptp host-local
LAB_TOOLS := $(addprefix $(TOOLS_BIN)/,$(KUBERNETES_TOOLS) etcd helm $(NVIDIA_TOOLS) $(RUNTIME_TOOLS))

# $(call version_of,MODULE,DIR) is the version that DIR/go.mod requires.
version_of = $(shell awk '$$1 == "$(1)" && $$2 ~ /^v/ { print $$2 }' $(2)/go.mod)

KUBERNETES_VERSION := $(call version_of,k8s.io/kubernetes,.)
KUBERNETES_STAMP := $(addprefix -X k8s.io/component-base/version.,gitVersion=$(KUBERNETES_VERSION) \
	gitMajor=1 gitMinor=$(word 2,$(subst ., ,$(KUBERNETES_VERSION))))

# $(call tool,NAME,DIR,MODULE,PACKAGE,MINUTES) builds NAME, and again when its
# module's version changes. File times would not do: a fresh clone has new ones.
define tool
$(TOOLS_BIN)/$(1): $(TOOLS_BIN)/../stamps/$(1)@$(call version_of,$(3),$(2))
	@echo "Building $(1) ($(5) on two cores the first time)"
	@mkdir -p $$(@D)
	@$(GO) build -C $(2) $$(TOOL_FLAGS) -ldflags '-s -w $(KUBERNETES_STAMP)' -o $$@ $(3)$(4)
	@touch $$@
$(TOOLS_BIN)/../stamps/$(1)@$(call version_of,$(3),$(2)):
	@mkdir -p $$(@D) && rm -f $$(@D)/$(1)@* && touch $$@
endef

$(eval $(call tool,kube-apiserver,.,k8s.io/kubernetes,/cmd/kube-apiserver,about 6 minutes))
$(foreach name,$(filter-out kube-apiserver,$(KUBERNETES_TOOLS)),\
	$(eval $(call tool,$(name),.,k8s.io/kubernetes,/cmd/$(name),about a minute)))
$(eval $(call tool,etcd,.,go.etcd.io/etcd/server/v3,,under a minute))
$(eval $(call tool,helm,.,helm.sh/helm/v4,/cmd/helm,about a minute))
$(foreach name,$(NVIDIA_TOOLS),\
	$(eval $(call tool,$(name),.,github.com/NVIDIA/nvidia-container-toolkit,/cmd/$(name),under a minute)))
$(foreach name,$(CONTAINERD_TOOLS),\
	$(eval $(call tool,$(name),hack/runtime,github.com/containerd/containerd/v2,/cmd/$(name),up to 2 minutes)))
# From 2.4 on, containerd's CDI cannot be turned off.
$(eval $(call tool,old-containerd,hack/oldruntime,github.com/containerd/containerd/v2,/cmd/containerd,about a minute))
$(eval $(call tool,ptp,hack/runtime,github.com/containernetworking/plugins,/plugins/main/ptp,seconds))
$(eval $(call tool,host-local,hack/runtime,github.com/containernetworking/plugins,/plugins/ipam/host-local,seconds))
$(eval $(call tool,nvidia-device-plugin,hack/nvidia,github.com/NVIDIA/k8s-device-plugin,/cmd/nvidia-device-plugin,about a minute))
$(eval $(call tool,controller-gen,hack/codegen,sigs.k8s.io/controller-tools,/cmd/controller-gen,under a minute))

$(addprefix $(TOOLS_BIN)/,$(RUNTIME_TOOLS)): TOOL_FLAGS := -tags no_btrfs,no_devmapper,no_zfs

# It comes with prometheus, and only tests use the two.
$(TOOLS_BIN)/promtool:
	@hack/fetch-prometheus.sh $(@D)

# These come from conda-forge. SKEW_VERSION is the oldest supported Kubernetes.
SKEW_VERSION := 1.34.3
SKEW_BIN := $(abspath $(TOOLS))/kubernetes-$(SKEW_VERSION)/bin
LINT_VERSION := 2.12.2
GOLANGCI_LINT ?= $(abspath $(TOOLS))/golangci-lint-$(LINT_VERSION)/bin/golangci-lint

# $(call conda,PACKAGES) installs the program that is the target.
define conda
@command -v micromamba >/dev/null || { echo "Installing $(1) takes micromamba: see https://mamba.readthedocs.io" >&2; exit 1; }
micromamba create --quiet --yes --prefix $(dir $(@D)) --channel conda-forge $(1)
endef

$(SKEW_BIN)/kubelet:
	$(call conda,kubernetes-server=$(SKEW_VERSION) kubernetes-node=$(SKEW_VERSION))

$(abspath $(TOOLS))/golangci-lint-$(LINT_VERSION)/bin/golangci-lint:
	$(call conda,golangci-lint=$(LINT_VERSION))
