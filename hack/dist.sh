#!/bin/sh
# Packs what `make dist` has built under $BIN into a release in $DIST.
set -eu

chart_version=${VERSION#v}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The package's defaults name the image that goes with it.
pack_chart() {
	cp -R "$CHART" "$work/gpupack"
	sed -i "s|^  repository: localhost/gpupack\$|  repository: $REPOSITORY|" "$work/gpupack/values.yaml"
	"$HELM" package "$work/gpupack" --version "$chart_version" --app-version "$VERSION" --destination "$DIST" >/dev/null
}

render() {
	"$HELM" template gpupack "$DIST/gpupack-$chart_version.tgz" --namespace gpupack-system "$@" >"$work/rendered.yaml"
	sed '\|app.kubernetes.io/managed-by: Helm|d' "$work/rendered.yaml"
}

# Rendered for the oldest supported Kubernetes, so that it applies to all.
write_manifest() {
	cat <<-END
		apiVersion: v1
		kind: Namespace
		metadata:
		  name: gpupack-system
		  labels:
		    pod-security.kubernetes.io/enforce: privileged
	END
	render --kube-version "$OLDEST_KUBERNETES"
}

# The manifest lacks these policies, whose API only later releases serve.
write_routing() {
	render --kube-version 1.36.0 --show-only templates/scheduler/routing.yaml --show-only templates/shares/translation.yaml
}

# Packs one platform's kubectl-gpu, and prints its entry of the krew manifest.
pack_cli() {
	os=${1%/*} arch=${1#*/}
	archive=kubectl-gpu-$VERSION-$os-$arch.tar.gz
	tar --create --gzip --file "$DIST/$archive" --owner=0 --group=0 --numeric-owner --mtime=@0 \
		LICENSE --directory "$BIN/$os-$arch" kubectl-gpu
	cat <<-END
		  - selector:
		      matchLabels: {os: $os, arch: $arch}
		    uri: $DOWNLOAD_URL/$archive
		    sha256: "$(sha256sum <"$DIST/$archive" | cut -d ' ' -f 1)"
		    bin: kubectl-gpu
	END
}

write_krew_manifest() {
	sed "s|@VERSION@|$VERSION|" deployments/krew.yaml
	for platform in $PLATFORMS; do pack_cli "$platform"; done
}

mkdir -p "$DIST"
# An earlier version's files would be taken for this one's.
rm -f "$DIST"/gpupack-*.tgz "$DIST"/gpupack-image-*.tar "$DIST"/kubectl-gpu-*.tar.gz

for arch in $ARCHITECTURES; do
	cp "$BIN/linux-$arch/gpupack.tar" "$DIST/gpupack-image-$VERSION-linux-$arch.tar"
done
pack_chart
write_manifest >"$DIST/gpupack.yaml"
write_routing >"$DIST/gpupack-routing.yaml"
write_krew_manifest >"$DIST/gpu.yaml"
cd "$DIST"
sha256sum gpupack-image-*.tar gpupack-*.tgz gpupack.yaml gpupack-routing.yaml gpu.yaml kubectl-gpu-*.tar.gz >SHA256SUMS
cat SHA256SUMS
