package compact

import (
	"bufio"
	"bytes"
	"io"

	resourceapi "k8s.io/api/resource/v1"
)

// protobufPrefix starts an API server's answer in protobuf. A runtime.Unknown follows it.
const protobufPrefix = "k8s\x00"

// IsProtobuf reports whether an API server's answer is in protobuf. It consumes none of it.
func IsProtobuf(body *bufio.Reader) bool {
	start, _ := body.Peek(len(protobufPrefix)) // It is shorter on an error.
	return string(start) == protobufPrefix
}

// Decode reads an answer that [IsProtobuf] and has a ResourceSliceList, and returns the slices packed.
// It builds none of the devices' maps, and holds only one encoded slice at a time.
func Decode(body *bufio.Reader) ([]*resourceapi.ResourceSlice, error) {
	if _, err := body.Discard(len(protobufPrefix)); err != nil {
		return nil, err
	}
	var decoded []*resourceapi.ResourceSlice
	var encoded bytes.Buffer
	decodeItem := func(item io.Reader) error {
		encoded.Reset()
		if _, err := encoded.ReadFrom(item); err != nil {
			return err
		}
		slice, err := decodeSlice(encoded.Bytes())
		decoded = append(decoded, slice)
		return err
	}
	err := streamField(body, unknownRaw, func(list io.Reader) error {
		return streamField(bufio.NewReader(list), listItems, decodeItem)
	})
	if err != nil {
		return nil, err
	}
	return decoded, nil
}

func decodeSlice(encoded []byte) (*resourceapi.ResourceSlice, error) {
	slice, table := &resourceapi.ResourceSlice{}, newTableWriter()
	var devices []resourceapi.Device
	// Unmarshal adds to what a message has already, so it can take one field at a time.
	decodeSpecField := func(f field) error {
		if f.number != specDevices {
			return slice.Spec.Unmarshal(f.encoded)
		}
		rest, err := table.addDevice(f.content)
		if err != nil {
			return err
		}
		devices = append(devices, resourceapi.Device{})
		return devices[len(devices)-1].Unmarshal(rest)
	}
	err := visitFields(encoded, func(f field) error {
		if f.number != sliceSpec {
			return slice.Unmarshal(f.encoded)
		}
		return visitFields(f.content, decodeSpecField)
	})
	if err != nil || len(devices) == 0 {
		return slice, err
	}
	for property := range table.positions {
		if err := properties.Get([]byte(property), decodeProperty).err; err != nil {
			return nil, err
		}
	}
	slice.Spec.Devices = devices
	setTable(slice, table.encoded)
	return slice, nil
}
