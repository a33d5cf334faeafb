package gcppubsub

import (
	"time"

	"github.com/ferry/ferry/gcppubsub/internal/wire"
	"github.com/ferry/ferry/messaging/driver"
)

// holdLimit is the longest wait that is spent in this process, on a timer.
// Pub/Sub counts deadlines in whole seconds, so it cannot time a shorter one.
const holdLimit = 2 * time.Second

// parks reports whether m may have to wait. Only a copy waits in Pub/Sub: the
// core makes one of an early original, which would use up a stream's limit.
func (r *receiver) parks(s *source, m *wire.Received) bool {
	return s.copies && r.queue.Lane <= driver.High && r.scan == nil && !m.NotBefore.IsZero()
}

// park sets aside a message that is due after wait, or reports false if the
// core should have it. The caller holds mu.
func (r *receiver) park(e *entry, l lease, attempt int, wait time.Duration) bool {
	roomy := r.mode == driver.Stream && r.asideCount < driver.MaxWindow && r.asideBytes+e.Bytes <= driver.MaxBufferBytes/2
	switch {
	case wait <= holdLimit && roomy:
		r.hold(*e, l, wait)
	case attempt > 1 && wait > holdLimit, attempt > 2:
		// Each return counts as a failed delivery. The core's new copy starts from none.
		return false
	case roomy:
		// It returns just before it is due, and a timer does the rest.
		r.order(errand{l.source, int32(min(wait, maxDeadline) / time.Second)}, l.ackID)
	default:
		r.order(errand{l.source, seconds(min(wait, maxDeadline))}, l.ackID)
	}
	return true
}

func (r *receiver) hold(e entry, l lease, wait time.Duration) {
	r.asideCount++
	r.asideBytes += e.Bytes
	l.timer = time.AfterFunc(wait, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.asideCount--
		r.asideBytes -= e.Bytes
		switch _, held := r.leases[e.Receipt]; {
		case !held:
		case r.stopped:
			r.finish(e.Receipt, release)
		default:
			r.offer(&e)
		}
	})
	r.leases[e.Receipt] = l
}
