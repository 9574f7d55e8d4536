# The image that `make image` builds without Docker. From the checkout's root:
#
#   docker build -f deployments/Dockerfile --build-arg VERSION=v0.1.0 -t gpupack:v0.1.0 .

# The node's libnvidia-ml is loaded at run time, and needs glibc. hack/dist.mk
# reads the base from these two lines. The digest is that of a multi-platform index.
ARG BASE_REPOSITORY=gcr.io/distroless/base-nossl-debian13
ARG BASE_DIGEST=sha256:3a2dbf10c2fdafe5865e2b03a4a3b9b23f2e280229a81730415379b76dc70592

# Its glibc must be no newer than the base's, or than the nodes', which run the hook.
FROM golang:1.26-bookworm AS build
WORKDIR /src
COPY . .
ARG VERSION=devel
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    make build /src/.tools/bin/nvidia-cdi-hook VERSION="$VERSION"

FROM $BASE_REPOSITORY@$BASE_DIGEST
COPY --from=build /src/bin/device-plugin /src/bin/dra-driver /src/bin/topo-scorer \
    /src/.tools/bin/nvidia-cdi-hook /usr/bin/
