package nvml

import (
	"encoding/binary"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// counters are the readings that a reset changes. Those that could not be read
// are nil or unknown.
type counters struct {
	uncorrectableECC *uint64
	// energy is what the GPU has used since the driver last started it.
	energy   *uint64
	recovery gpu.RecoveryAction
	// These tell a GPU that has no such reading from a call that failed.
	eccAnswered, recoveryAnswered bool

	// An open session keeps the GPU started, and so does persistence mode.
	session    *session
	persistent bool
}

func (p *probe) counters() counters {
	c := counters{session: p.session, persistent: true}
	failures := p.failures
	c.recovery = p.recovery()
	c.recoveryAnswered = p.failures == failures
	if p.has.persistence {
		mode, code := p.handle.GetPersistenceMode()
		c.persistent = p.ok(code) && mode == gonvml.FEATURE_ENABLED
	}
	errorCount, code := p.handle.GetTotalEccErrors(gonvml.MEMORY_ERROR_TYPE_UNCORRECTED, gonvml.VOLATILE_ECC)
	if p.ok(code) {
		c.uncorrectableECC = &errorCount
	}
	c.eccAnswered = isAnswer(code)
	if p.has.energy {
		if n, code := p.handle.GetTotalEnergyConsumption(); p.ok(code) {
			c.energy = &n
		}
	}
	return c
}

func isAnswer(code gonvml.Return) bool {
	return code == gonvml.SUCCESS || unavailable(code)
}

var recoveryActions = map[gonvml.DeviceGpuRecoveryAction]gpu.RecoveryAction{
	gonvml.GPU_RECOVERY_ACTION_NONE:                gpu.RecoveryNone,
	gonvml.GPU_RECOVERY_ACTION_GPU_RESET:           gpu.RecoveryReset,
	gonvml.GPU_RECOVERY_ACTION_BUS_RESET:           gpu.RecoveryReset,
	gonvml.GPU_RECOVERY_ACTION_NODE_REBOOT:         gpu.RecoveryReboot,
	gonvml.GPU_RECOVERY_ACTION_SYSTEM_REBOOT:       gpu.RecoveryReboot,
	gonvml.GPU_RECOVERY_ACTION_DRAIN_AND_RESET:     gpu.RecoveryDrainAndReset,
	gonvml.GPU_RECOVERY_ACTION_DRAIN_P2P:           gpu.RecoveryDrainP2P,
	gonvml.GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN: gpu.RecoveryIMEXDomain,
}

func (p *probe) recovery() gpu.RecoveryAction {
	if !p.has.fields {
		return gpu.RecoveryUnknown
	}
	fields := []gonvml.FieldValue{{FieldId: gonvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
	if !p.ok(p.handle.GetFieldValues(fields)) || !p.ok(gonvml.Return(fields[0].NvmlReturn)) {
		return gpu.RecoveryUnknown
	}
	return recoveryActions[gonvml.DeviceGpuRecoveryAction(binary.NativeEndian.Uint32(fields[0].Value[:]))]
}

// vitals reads a GPU's health. It keeps the last value of whatever cannot be
// read now: a failed call is no sign that a fault has gone.
func (p *probe) vitals(c counters) gpu.Vitals {
	v := &p.cache.vitals
	p.cache.eccRead = p.cache.eccRead || c.eccAnswered
	p.cache.recoveryRead = p.cache.recoveryRead || c.recoveryAnswered
	if c.uncorrectableECC != nil {
		v.UncorrectableECC = *c.uncorrectableECC
	}
	if c.recovery != gpu.RecoveryUnknown {
		v.Recovery = c.recovery
	}
	p.readRowRemapping()
	p.readSRAM()
	p.readFabric()
	vitals := *v
	vitals.NoPersistence = !c.persistent
	vitals.ECCUnread = !p.cache.eccRead
	vitals.RowRemapUnread = p.has.remappedRows && !p.cache.rowRemapRead
	vitals.SRAMUnread = p.has.sram && !p.cache.sramRead
	if p.resetRequired && vitals.Recovery != gpu.RecoveryReboot {
		vitals.Recovery = gpu.RecoveryReset
	}
	vitals.RecoveryUnread = !p.cache.recoveryRead && vitals.Recovery == gpu.RecoveryUnknown
	return vitals
}

func (p *probe) readRowRemapping() {
	if !p.has.remappedRows {
		return
	}
	switch _, _, _, failed, code := p.handle.GetRemappedRows(); {
	case p.ok(code):
		p.cache.vitals.RowRemapFailed, p.cache.rowRemapRead = failed, true
	case unavailable(code):
		// MIG instances hide this reading from a GPU that has it.
		p.cache.rowRemapRead = !p.cache.mode.enabled
	}
}

func (p *probe) readSRAM() {
	if !p.has.sram {
		return
	}
	status, code := p.handle.GetSramEccErrorStatus()
	if p.ok(code) {
		p.cache.vitals.SRAMThresholdExceeded = status.BThresholdExceeded != 0
	}
	p.cache.sramRead = p.cache.sramRead || isAnswer(code)
}
