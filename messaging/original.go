package messaging

import (
	"slices"
	"sync"

	"github.com/ferry/ferry/messaging/driver"
)

// An original remembers the parts of a message that a handler can change in
// place. Reusing it spares an allocation for each message that succeeds.
type original struct {
	body    []byte
	headers []string // name, value, name, value
}

// keptBytes is the most that an idle worker pins. Larger buffers go to largeBodies.
const keptBytes = 64 << 10

var largeBodies sync.Pool

func (o *original) save(m *driver.Message) {
	if len(m.Body) > keptBytes {
		if spare, ok := largeBodies.Get().(*[]byte); ok {
			o.body = *spare
		}
	}
	o.body = append(o.body[:0], m.Body...)
	for name, value := range m.Headers {
		o.headers = append(o.headers, name, value)
	}
}

func (o *original) restore(m *driver.Message) {
	m.Body = append([]byte(nil), o.body...) // the buffer may be far larger, and the message may wait long
	if m.Headers != nil {
		m.Headers = make(map[string]string, len(o.headers)/2)
		for pair := range slices.Chunk(o.headers, 2) {
			m.Headers[pair[0]] = pair[1]
		}
	}
}

func (o *original) reset() {
	if cap(o.body) > keptBytes {
		largeBodies.Put(new(o.body))
		o.body = nil
	}
	clear(o.headers)
	o.headers = o.headers[:0]
}
