package memory

import (
	"slices"
	"sync"

	"github.com/ferry/ferry/messaging/driver"
)

// A hand holds a receiver's unsettled entries. It has a cache line and a mutex of
// its own, taken after the queue's, so that acks do not contend with publishers.
type hand struct {
	mu      sync.Mutex
	entries []entry // by receipt
	free    []driver.Receipt
	full    bool // room has found none since the last remove
}

func (h *hand) count() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.entries) - len(h.free)
}

// room returns how many more entries fit the window.
func (h *hand) room(window int) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	room := window - (len(h.entries) - len(h.free))
	h.full = h.full || room <= 0
	return room
}

// add returns the receipt for e. h.mu is held.
func (h *hand) add(e entry) driver.Receipt {
	n := len(h.free)
	if n == 0 {
		h.entries = append(h.entries, e)
		return driver.Receipt(len(h.entries) - 1)
	}
	receipt := h.free[n-1]
	h.entries[receipt], h.free = e, h.free[:n-1]
	return receipt
}

// remove returns the entry, or none after empty, and whether the receiver may be waiting for its place.
func (h *hand) remove(receipt driver.Receipt) (e entry, wasFull bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.entries == nil {
		return entry{}, false
	}
	e, wasFull = h.entries[receipt], h.full
	h.entries[receipt], h.free, h.full = entry{}, append(h.free, receipt), false
	return e, wasFull
}

func (h *hand) list() []entry {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(h.entries), isFree)
}

// empty removes and returns the entries.
func (h *hand) empty() []entry {
	h.mu.Lock()
	defer h.mu.Unlock()
	entries := slices.DeleteFunc(h.entries, isFree)
	h.entries, h.free = nil, nil
	return entries
}

func isFree(e entry) bool { return e.seq == 0 }
