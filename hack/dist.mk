# The release files. docs/install.md lists them.

DIST ?= dist
# PLATFORMS are those of kubectl-gpu.
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
# ARCHITECTURES are those of the image.
ARCHITECTURES ?= $(or $(notdir $(filter linux/%,$(PLATFORMS))),$(HOST_ARCH))
# DOWNLOAD_URL is where the krew manifest says that the archives are.
DOWNLOAD_URL ?= https://github.com/gpupack/gpupack/releases/download/$(VERSION)
# Without cgo, kubectl-gpu runs on any Linux.
CLI_CGO_ENABLED ?= 0

# The image's base is the Dockerfile's. BASE_REPOSITORY may name a mirror.
dockerfile_default = $(shell sed -n 's/^ARG $(1)=//p' deployments/Dockerfile)
BASE_REPOSITORY ?= $(call dockerfile_default,BASE_REPOSITORY)
BASE_DIGEST ?= $(call dockerfile_default,BASE_DIGEST)

# The agents need cgo. These are the C compilers for an architecture that is not this machine's.
CC_amd64 ?= x86_64-linux-gnu-gcc
CC_arm64 ?= aarch64-linux-gnu-gcc
CC_PACKAGES_amd64 := gcc-x86-64-linux-gnu libc6-dev-amd64-cross
CC_PACKAGES_arm64 := gcc-aarch64-linux-gnu libc6-dev-arm64-cross

HOST_ARCH = $(shell $(GO) env GOHOSTARCH)
IMAGE_PACKAGES = $(addprefix ./cmd/,$(IMAGE_COMMANDS)) github.com/NVIDIA/nvidia-container-toolkit/cmd/nvidia-cdi-hook

# $(call compiler,ARCH)
compiler = $(if $(filter $(HOST_ARCH),$(1)),$(shell $(GO) env CC),$(CC_$(1)))
# $(call release_image,ARCH,ARCHIVE) is a recipe that builds the programs and puts them on the base.
define release_image
@echo "Building the image for linux/$(1) (up to 10 minutes on two cores the first time)"
@$(call build,lab,$(LAB),./hack/image)
@export GOOS=linux GOARCH=$(1) CGO_ENABLED=1 CC='$(call compiler,$(1))'; $(call build,$(VERSION),$(BIN)/linux-$(1),$(IMAGE_PACKAGES))
@$(LAB)/image -base '$(BASE_REPOSITORY)@$(BASE_DIGEST)' -arch $(1) -tag $(IMAGE) -o $(2) \
	$(addprefix $(BIN)/linux-$(1)/,$(notdir $(IMAGE_PACKAGES)))
endef

.PHONY: dist check-version push
dist: check-version $(addprefix check-compiler-,$(ARCHITECTURES)) $(addprefix dist-image-,$(ARCHITECTURES)) $(TOOLS_BIN)/helm ## Build the release files into dist/, for the image REPOSITORY
	@for platform in $(PLATFORMS); do \
		echo "Building kubectl-gpu for $$platform (a few minutes on two cores the first time)"; \
		os=$${platform%/*} arch=$${platform#*/}; \
		GOOS=$$os GOARCH=$$arch CGO_ENABLED=$(CLI_CGO_ENABLED) $(call go_build,$(VERSION),$(BIN)/$$os-$$arch,./cmd/kubectl-gpu) || exit; \
	done
	@VERSION='$(VERSION)' REPOSITORY='$(REPOSITORY)' PLATFORMS='$(PLATFORMS)' ARCHITECTURES='$(ARCHITECTURES)' \
		DOWNLOAD_URL='$(DOWNLOAD_URL)' BIN='$(BIN)' DIST='$(DIST)' CHART=$(CHART) HELM='$(TOOLS_BIN)/helm' \
		OLDEST_KUBERNETES=$(SKEW_VERSION) hack/dist.sh

dist-image-%: FORCE
	$(call release_image,$*,$(BIN)/linux-$*/gpupack.tar)

check-compiler-%: FORCE
	@test -n '$(CC_PACKAGES_$*)' || { echo "The image cannot be built for $*: ARCHITECTURES takes amd64 and arm64." >&2; exit 1; }
	@echo '#include <stdlib.h>' | $(call compiler,$*) -E - >/dev/null || { \
		echo "The image for $* needs the C compiler $(call compiler,$*) and its glibc. On Debian and Ubuntu:"; \
		echo "  apt-get install $(if $(filter $(HOST_ARCH),$*),gcc libc6-dev,$(CC_PACKAGES_$*))"; \
		$(if $(filter-out $(HOST_ARCH),$*),echo "Or name another as CC_$*. Or leave $* out with ARCHITECTURES=$(HOST_ARCH).";) \
		exit 1; } >&2

# Helm and krew want a semantic version, and an image's tag takes no plus sign.
check-version:
	@echo '$(VERSION)' | grep -Eq '^v[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$$' || \
		{ echo "VERSION is $(VERSION), but a release needs one such as v1.2.3 or v1.2.3-rc.1." >&2; exit 1; }

push: ## Push the images in dist/ to REPOSITORY, as one multi-platform index
	@test '$(REPOSITORY)' != localhost/gpupack || { echo "Name a registry, as in: make dist push REPOSITORY=registry.example.com/gpupack" >&2; exit 1; }
	$(GO) run ./hack/push $(IMAGE) $(DIST)/gpupack-image-$(VERSION)-linux-*.tar

# The version is fixed, and the CLI built as the other programs are, so that
# nothing is compiled twice.
RELEASE := $(LAB)/release
release_variables = VERSION=v0.0.0-test BIN=$(RELEASE)/bin DIST=$(RELEASE)/dist \
	PLATFORMS=linux/$(HOST_ARCH) ARCHITECTURES='amd64 arm64' CLI_CGO_ENABLED=1
run_release = $(CURDIR)/$(LAB)/release.test -test.v -test.timeout=40m $(TEST_FLAGS)

.PHONY: test-dist
test-dist: check-compiler-amd64 check-compiler-arm64 lab-build $(LAB)/release.test ## Build a release, and follow docs/install.md with it on a lab of its own
	@$(call build,lab,$(LAB),./test/baseimage/cmd/with-base)
	@$(LAB)/with-base $(MAKE) --no-print-directory dist $(release_variables)
	@cd test/release && $(run_release) -test.run '$(RUN)' -test.skip OnLab
	@cd test/release && $(AS_ROOT) $(run_release) -test.run '($(RUN)).*OnLab'
