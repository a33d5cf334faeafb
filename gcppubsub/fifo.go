package gcppubsub

import (
	"slices"

	"github.com/ferry/ferry/messaging/driver"
)

// An entry is a delivery that waits for Next.
type entry struct {
	driver.Delivery
	source *source
}

// A fifo is a queue of entries that uses its memory again.
type fifo struct {
	entries []entry
	head    int
}

func (f *fifo) len() int      { return len(f.entries) - f.head }
func (f *fifo) front() *entry { return &f.entries[f.head] }

func (f *fifo) push(e *entry) {
	if len(f.entries) == cap(f.entries) && f.head >= f.len() {
		f.entries, f.head = slices.Delete(f.entries, 0, f.head), 0
	}
	f.entries = append(f.entries, *e)
}

func (f *fifo) pop() {
	f.entries[f.head] = entry{}
	if f.head++; f.len() == 0 {
		f.entries, f.head = f.entries[:0], 0
	}
}

// dropNewest offers each entry to drop, the newest first, and removes those that it takes.
func (f *fifo) dropNewest(drop func(*entry) bool) {
	live := f.entries[f.head:]
	for i := len(live) - 1; i >= 0; i-- {
		if drop(&live[i]) {
			live[i].source = nil
		}
	}
	f.entries = f.entries[:f.head+len(slices.DeleteFunc(live, func(e entry) bool { return e.source == nil }))]
}
