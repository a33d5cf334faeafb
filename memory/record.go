package memory

import (
	"encoding/binary"
	"strings"
	"sync"
	"time"

	"github.com/ferry/ferry/messaging/driver"
)

// pageBytes is the size of an allocation that small records share.
const pageBytes = 16 << 10

// A record is a stored message. Its text is immutable, so queues share it and
// each delivery gets headers and a body of its own.
type record struct {
	// data holds pairs, each as two lengths and two texts: the ID and the key,
	// then the name and value of each header. The body follows.
	data        string
	bodyAt      int
	publishedAt time.Time
}

// A draft is a message that is about to become a record. Later messages use its memory again.
type draft struct {
	*driver.Message
	head []byte
}

var drafts = sync.Pool{New: func() any { return new(draft) }}

func newDraft(m *driver.Message) *draft {
	d := drafts.Get().(*draft)
	d.Message, d.head = m, d.head[:0]
	d.put(m.ID, m.Key)
	for name, value := range m.Headers {
		d.put(name, value)
	}
	m.EachField(driver.NativeID|driver.NativeKey|driver.NativePublishedAt, d.put)
	return d
}

func (d *draft) put(first, second string) {
	head := binary.LittleEndian.AppendUint64(d.head, uint64(len(first))|uint64(len(second))<<32)
	d.head = append(append(head, first...), second...)
}

func cutPair(head string) (first, second, rest string) {
	lengths := binary.LittleEndian.Uint64([]byte(head[:8]))
	secondAt := 8 + uint32(lengths)
	end := secondAt + uint32(lengths>>32)
	return head[8:secondAt], head[secondAt:end], head[end:]
}

func (d *draft) size() int { return len(d.head) + len(d.Body) }

// finish ends the draft, and writes its record on a page that has room for it.
func (d *draft) finish(page *strings.Builder) record {
	from := page.Len()
	page.Write(d.head)
	page.Write(d.Body)
	r := record{data: page.String()[from:], bodyAt: len(d.head), publishedAt: d.PublishedAt}
	if r.publishedAt.IsZero() {
		r.publishedAt = time.Now()
	}
	d.Message = nil
	drafts.Put(d)
	return r
}

// alone is finish in an allocation of the record's own.
func (d *draft) alone() record {
	var page strings.Builder
	page.Grow(d.size())
	return d.finish(&page)
}

func newRecord(m *driver.Message) record { return newDraft(m).alone() }

// readHead fills in all of m but the body. Its text is a copy, so a handler that keeps an ID keeps no page.
func (r *record) readHead(m *driver.Message) {
	*m = driver.Message{}
	m.PublishedAt = r.publishedAt
	var head, name, value string
	for m.ID, m.Key, head = cutPair(strings.Clone(r.data[:r.bodyAt])); head != ""; {
		name, value, head = cutPair(head)
		m.SetHeader(name, value)
	}
}

func (r *record) read(m *driver.Message) {
	r.readHead(m)
	if r.bodyAt < len(r.data) {
		m.Body = []byte(r.data[r.bodyAt:])
	}
}
