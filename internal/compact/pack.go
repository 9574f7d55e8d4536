package compact

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	resourceapi "k8s.io/api/resource/v1"
)

// annotation holds the table of a packed slice. No API server accepts a key with a space,
// so no driver can set it.
//
// The table is a protobuf message. It has each distinct property once, as the field that it is in
// a Device. After the properties of each device comes a field tableDevice, with their positions.
const annotation = "gpupack.io/packed devices"

const tableDevice protowire.Number = 1

// Pack returns a packed copy of a slice, or the slice itself if it is packed or has no devices.
// The taints of its devices may be changed, but not their number or order.
func Pack(slice *resourceapi.ResourceSlice) *resourceapi.ResourceSlice {
	if isPacked(slice) || len(slice.Spec.Devices) == 0 {
		return slice
	}
	packed := *slice
	packed.Annotations, packed.Spec.Devices = maps.Clone(slice.Annotations), slices.Clone(slice.Spec.Devices)
	for i := range packed.Spec.Devices {
		d := &packed.Spec.Devices[i]
		d.Attributes, d.Capacity, d.ConsumesCounters = nil, nil, nil
	}
	setTable(&packed, tableOf(slice.Spec.Devices))
	return &packed
}

// Unpack is the inverse of Pack. It returns a slice that is not packed as it is.
func Unpack(slice *resourceapi.ResourceSlice) *resourceapi.ResourceSlice {
	if !isPacked(slice) {
		return slice
	}
	return Read(slice).Expand()
}

func isPacked(slice *resourceapi.ResourceSlice) bool { return slice.Annotations[annotation] != "" }

func setTable(slice *resourceapi.ResourceSlice, table []byte) {
	if slice.Annotations == nil {
		slice.Annotations = map[string]string{}
	}
	slice.Annotations[annotation] = string(table)
}

func tableOf(devices []resourceapi.Device) []byte {
	table := newTableWriter()
	for i := range devices {
		d := resourceapi.Device{Attributes: devices[i].Attributes, ConsumesCounters: devices[i].ConsumesCounters}
		// Encoding a Quantity can change it, and others may be reading those of a request policy.
		d.Capacity = (&resourceapi.Device{Capacity: devices[i].Capacity}).DeepCopy().Capacity
		// Nothing in a Device can fail to be encoded, or be encoded badly.
		encoded, _ := d.Marshal()
		_, _ = table.addDevice(encoded)
	}
	return table.encoded
}

type tableWriter struct {
	encoded   []byte
	positions map[string]int
	// listed and rest are buffers.
	listed, rest []byte
}

func newTableWriter() *tableWriter { return &tableWriter{positions: map[string]int{}} }

// addDevice takes the properties of an encoded Device. It returns its other fields, which are
// valid until the next call.
func (t *tableWriter) addDevice(device []byte) ([]byte, error) {
	t.listed, t.rest = t.listed[:0], t.rest[:0]
	err := visitFields(device, func(f field) error {
		if f.number != deviceAttributes && f.number != deviceCapacity && f.number != deviceCounters {
			t.rest = append(t.rest, f.encoded...)
			return nil
		}
		position, known := t.positions[string(f.encoded)]
		if !known {
			position = len(t.positions)
			t.positions[string(f.encoded)], t.encoded = position, append(t.encoded, f.encoded...)
		}
		t.listed = protowire.AppendVarint(t.listed, uint64(position))
		return nil
	})
	t.encoded = protowire.AppendBytes(protowire.AppendTag(t.encoded, tableDevice, protowire.BytesType), t.listed)
	return t.rest, err
}
