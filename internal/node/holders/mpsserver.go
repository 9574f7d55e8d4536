package holders

// IsMPSServer reports whether a process has the name of NVIDIA's MPS server, which the kernel
// cuts to 15 characters. Any process can take that name, so it must earn no privilege.
func (root ProcFS) IsMPSServer(pid int) bool {
	name, _ := root.read(pid, "comm")
	return name == "nvidia-cuda-mps\n"
}
