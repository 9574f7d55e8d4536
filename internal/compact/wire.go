package compact

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"

	"google.golang.org/protobuf/encoding/protowire"
)

// The numbers of fields in the protobuf encoding of the API, which never change.
const (
	unknownRaw       protowire.Number = 2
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

// streamField reads a message to its end, and calls visit with the content of each field of one
// number. All of its fields must be strings or messages.
func streamField(message *bufio.Reader, wanted protowire.Number, visit func(io.Reader) error) error {
	for {
		tag, err := binary.ReadUvarint(message)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		size, err := binary.ReadUvarint(message)
		if err != nil {
			return fmt.Errorf("reading the size of a protobuf field: %w", err)
		}
		number, kind := protowire.DecodeTag(tag)
		if kind != protowire.BytesType || size > math.MaxInt64 {
			return fmt.Errorf("protobuf field %d is not a message", number)
		}
		content := &io.LimitedReader{R: message, N: int64(size)}
		if number == wanted {
			err = visit(content)
		} else {
			_, err = io.Copy(io.Discard, content)
		}
		switch {
		case err != nil:
			return err
		case content.N > 0:
			return io.ErrUnexpectedEOF
		}
	}
}
