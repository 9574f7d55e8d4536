package sim

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	// firstServerPID is above any real PID, because a simulated server is no process.
	firstServerPID = 1<<22 + 1
	maxMPSClients  = 48

	invalidCommand = "Invalid command"
)

var memoryLimitSyntax = regexp.MustCompile(`^(\d{1,9})([MG])$`)

// mpsDaemon is the state of a stand-in control daemon.
type mpsDaemon struct {
	devices   []string
	multiUser bool
	// defaults go to the next server.
	defaults mpsLimits
	// server is nil until the first client. Clients of other users are waiting until its own have left.
	server  *mpsServer
	waiting []mpsClient
	started int
	quit    bool
}

// mpsLimits is what each client may use. mebibytes is keyed by UUID.
type mpsLimits struct {
	percent   float64
	mebibytes map[string]int
}

type mpsServer struct {
	pid, uid string
	limits   mpsLimits
	clients  []string
	faulted  bool
}

type mpsClient struct{ pid, uid string }

func newMPSDaemon(devices []string, multiUser bool) *mpsDaemon {
	return &mpsDaemon{devices: devices, multiUser: multiUser, defaults: mpsLimits{100, map[string]int{}}}
}

// execute returns a command's reply. As with NVIDIA's daemon, a bad command is no failure of the program.
func (d *mpsDaemon) execute(command string, args []string) string {
	switch {
	case command == "quit":
		d.quit = true
	case strings.Contains(command, "_default_"):
		return d.useLimits(&d.defaults, strings.Replace(command, "_default_", "_", 1), args)
	case command == "get_server_list":
		if d.server != nil {
			return d.server.pid
		}
	case command == "simulate_client" && len(args) == 2:
		return d.connect(mpsClient{args[0], args[1]})
	case command == "simulate_client_exit" && len(args) == 1:
		d.disconnect(args[0])
	case command == "simulate_fault" && d.server != nil:
		d.server.faulted = true
	case len(args) == 0:
		return invalidCommand
	case d.server == nil || d.server.pid != args[0]:
		return "Server " + args[0] + " not found"
	default:
		return d.executeOnServer(command, args[1:])
	}
	return ""
}

func (d *mpsDaemon) executeOnServer(command string, args []string) string {
	switch {
	case command == "get_client_list":
		return strings.Join(d.server.clients, "\n")
	case command == "get_server_status" && d.server.faulted:
		return "FAULT"
	case command == "get_server_status":
		return "ACTIVE"
	case command == "terminate_client" && len(args) == 1:
		if !slices.Contains(d.server.clients, args[0]) {
			return "1" // CUDA_ERROR_INVALID_VALUE
		}
		d.disconnect(args[0])
		return "0"
	}
	return d.useLimits(&d.server.limits, command, args)
}

// useLimits reads or changes the defaults, or a server's limits.
func (d *mpsDaemon) useLimits(limits *mpsLimits, command string, args []string) string {
	switch {
	case command == "set_active_thread_percentage" && len(args) == 1:
		percent, err := strconv.ParseFloat(args[0], 64)
		if err != nil || percent <= 0 || percent > 100 {
			return invalidCommand
		}
		limits.percent = percent
		fallthrough
	case command == "get_active_thread_percentage":
		return fmt.Sprintf("%.1f", limits.percent)
	case command == "set_device_pinned_mem_limit" && len(args) == 2 && memoryLimitSyntax.MatchString(args[1]):
		parts := memoryLimitSyntax.FindStringSubmatch(args[1])
		mebibytes, _ := strconv.Atoi(parts[1])
		if parts[2] == "G" {
			mebibytes <<= 10
		}
		if uuid := d.device(args[0]); uuid != "" { // An unknown device is accepted, and ignored.
			limits.mebibytes[uuid] = mebibytes
		}
		return ""
	case command == "get_device_pinned_mem_limit" && len(args) == 1:
		// NVIDIA's daemon rounds down to the largest unit.
		mebibytes := limits.mebibytes[d.device(args[0])]
		if mebibytes >= 1<<10 {
			return fmt.Sprintf("%dG", mebibytes>>10)
		}
		return fmt.Sprintf("%dM", mebibytes)
	}
	return invalidCommand
}

// device returns the UUID of the visible device with an ordinal, or "". NVIDIA's manual allows a UUID
// too, but its own plugin has found that a limit by UUID is not applied.
func (d *mpsDaemon) device(name string) string {
	for ordinal, uuid := range d.devices {
		if name == strconv.Itoa(ordinal) {
			return uuid
		}
	}
	return ""
}

// connect replies with a client's percentage and its MiB of each device, where 0 is no limit.
func (d *mpsDaemon) connect(client mpsClient) string {
	otherUser := d.server != nil && !d.multiUser && d.server.uid != client.uid
	switch {
	case len(d.devices) == 0:
		return "failed"
	case otherUser && len(d.server.clients) > 0:
		d.waiting = append(d.waiting, client)
		return "waiting"
	case otherUser || d.server == nil:
		limits := mpsLimits{d.defaults.percent, maps.Clone(d.defaults.mebibytes)}
		d.server = &mpsServer{pid: strconv.Itoa(firstServerPID + d.started), uid: client.uid, limits: limits}
		d.started++
	case d.server.faulted || len(d.server.clients) >= maxMPSClients*len(d.devices):
		return "failed"
	}
	d.server.clients = append(d.server.clients, client.pid)
	reply := fmt.Sprintf("%g%%", d.server.limits.percent)
	for _, uuid := range d.devices {
		reply += fmt.Sprintf(" %dM", d.server.limits.mebibytes[uuid])
	}
	return reply
}

func (d *mpsDaemon) disconnect(pid string) {
	d.waiting = slices.DeleteFunc(d.waiting, func(client mpsClient) bool { return client.pid == pid })
	if d.server == nil {
		return
	}
	d.server.clients = slices.DeleteFunc(d.server.clients, func(client string) bool { return client == pid })
	if len(d.server.clients) > 0 {
		return
	}
	waiting := d.waiting
	d.server.faulted, d.waiting = false, nil
	for _, client := range waiting {
		d.connect(client)
	}
}
