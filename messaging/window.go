package messaging

import (
	"math/bits"
	"time"

	"github.com/ferry/ferry/messaging/driver"
)

const (
	// lookahead is the work that a subscriber keeps at hand beyond what is
	// running: enough to cover a slow round trip, and little to keep from a replica.
	lookahead = 200 * time.Millisecond
	// inPlaceWindow leaves room for healthy messages beside those that wait for a retry.
	inPlaceWindow = 256
)

// A window is the number of messages that a consumer asks the broker for. It
// follows the handler's speed, so that one default suits handlers of a
// microsecond and of a minute.
type window struct {
	size, least, most int
	slots             int // messages that can be in handlers at once

	// Since the last look:
	messages, bytes int
	busy            time.Duration
}

func newWindow(s *subscription, slots int) window {
	w := window{slots: slots, least: min(2*slots, driver.MaxWindow), most: driver.MaxWindow}
	if s.inPlace {
		w.least = max(w.least, inPlaceWindow)
	}
	if s.Ordered { // a broker cannot change it without reordering
		w.most = w.least
	}
	w.size = w.least
	return w
}

// observe counts messages that kept a slot each for took, and reports by how much the size changed.
func (w *window) observe(messages, bytes int, took time.Duration) (change int) {
	w.messages += messages
	w.bytes += bytes
	w.busy += took * time.Duration(messages)
	if w.messages < w.size && w.busy < time.Duration(w.slots)*2*lookahead {
		return 0
	}
	each := max(w.busy/time.Duration(w.messages), time.Microsecond)
	want := min(w.slots+int(int64(w.slots)*int64(lookahead)/int64(each)), maxHeldBytes/(w.bytes/w.messages+1))
	w.messages, w.bytes, w.busy = 0, 0, 0

	// Resizing costs the broker work, so only a clear difference counts.
	if want < 2*w.size && want > w.size/4 {
		return 0
	}
	before := w.size // it grows in steps, or a few quick messages would keep a whole backlog from other processes
	w.size = min(max(1<<bits.Len(uint(want))/2, w.least), w.most, 16*before)
	return w.size - before
}
