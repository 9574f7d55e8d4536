package compact

import (
	"google.golang.org/protobuf/encoding/protowire"
)

// The numbers of fields in the protobuf encoding of resource.k8s.io/v1, which never change.
const (
	listItems        protowire.Number = 2
	sliceSpec        protowire.Number = 2
	specDevices      protowire.Number = 6
	deviceAttributes protowire.Number = 2
	deviceCapacity   protowire.Number = 3
	deviceCounters   protowire.Number = 4
)

// field is one field of a protobuf message.
type field struct {
	number protowire.Number
	// encoded is the whole field, with its tag.
	encoded []byte
	// content is empty unless the field is a string or a message.
	content []byte
}

// visitFields calls visit for each field of a message, up to the first error.
func visitFields(message []byte, visit func(field) error) error {
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return protowire.ParseError(size)
		}
		f := field{number: number, encoded: message[:size]}
		if kind == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(message)
			f.content, _ = protowire.ConsumeBytes(message[tagSize:])
		}
		if err := visit(f); err != nil {
			return err
		}
		message = message[size:]
	}
	return nil
}
