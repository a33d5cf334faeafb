package memory

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/ferry/ferry/messaging/driver"
)

// A receiver takes messages from one queue, whose mutex guards it.
type receiver struct {
	q       *queue
	mode    driver.ReceiveMode
	ctx     context.Context
	cancel  context.CancelCauseFunc
	onClose func()

	window  int
	hand    *hand
	last    uint64 // where a scan ends
	taken   []record
	stopped bool
	waiting bool
	signal  chan struct{}
}

func (q *queue) attach(opts driver.ReceiveOptions) *receiver {
	r := &receiver{q: q, mode: opts.Mode, window: opts.Window, hand: new(hand), signal: make(chan struct{}, 1)}
	r.ctx, r.cancel = context.WithCancelCause(context.Background())
	q.mu.Lock()
	defer q.mu.Unlock()
	q.unpark()
	r.last = q.seq
	q.receivers = append(q.receivers, r)
	return r
}

func (r *receiver) room() int {
	switch {
	case r.stopped, r.q.exclusive && r.q.receivers[0] != r:
		return 0
	case r.mode == driver.Scan:
		return r.window
	}
	return r.hand.room(r.window)
}

func (r *receiver) wake() {
	if r.waiting {
		r.waiting = false
		r.nudge()
	}
}

func (r *receiver) nudge() {
	select {
	case r.signal <- struct{}{}:
	default:
	}
}

func (r *receiver) Next(ctx context.Context, buf []driver.Delivery) (int, error) {
	q := r.q
	q.mu.Lock()
	err := r.await(ctx)
	if err == nil {
		r.take(buf)
	}
	q.wakeOne()
	q.mu.Unlock()

	// Copying out needs no lock.
	n := len(r.taken)
	for i := range r.taken {
		r.taken[i].read(&buf[i].Message)
		buf[i].Bytes = len(r.taken[i].data)
	}
	clear(r.taken)
	r.taken = r.taken[:0]
	return n, err
}

// await returns nil once there is a message to take. q.mu is held, except while it waits.
func (r *receiver) await(ctx context.Context) error {
	q := r.q
	for {
		if r.ctx.Err() != nil {
			return context.Cause(r.ctx)
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		untilDue := q.unpark()
		switch {
		case r.room() > 0 && r.hasNext():
			return nil
		case r.mode == driver.Scan:
			return io.EOF
		}
		var due <-chan time.Time
		if untilDue > 0 {
			due = time.After(untilDue)
		}
		r.waiting = true
		q.mu.Unlock()
		select {
		case <-r.signal:
		case <-due:
		case <-ctx.Done():
		}
		q.mu.Lock()
		r.waiting = false
	}
}

func (r *receiver) hasNext() bool {
	return r.q.length() > 0 && (r.mode != driver.Scan || r.q.front().seq <= r.last)
}

func (r *receiver) take(buf []driver.Delivery) {
	buf = buf[:min(len(buf), r.room())]
	r.hand.mu.Lock()
	defer r.hand.mu.Unlock()
	for i, bytes := 0, 0; i < len(buf) && bytes < driver.MaxBufferBytes && r.hasNext(); i++ {
		e := r.q.pop()
		buf[i].Redeliveries, buf[i].Routed = e.deliveries, true
		e.deliveries++
		buf[i].Receipt = r.hand.add(e)
		r.taken = append(r.taken, e.record)
		bytes += len(e.data)
	}
}

func (r *receiver) Settle(receipt driver.Receipt, o driver.Outcome) {
	q := r.q
	if o != driver.Ack {
		if r.mode == driver.Scan { // each message comes once, so it goes back at Close
			return
		}
		q.mu.Lock()
		defer q.mu.Unlock()
		defer q.wakeOne()
	}
	e, wasFull := r.hand.remove(receipt)
	switch {
	case e.seq == 0: // the session has ended
	case o == driver.Ack:
	case o == driver.Bury && q.dead != nil:
		q.bury(e.record, driver.ReasonExhausted, "the message was too large to copy")
	default:
		q.giveBack(e)
	}
	if wasFull {
		r.nudge()
	}
}

func (r *receiver) Resize(window int) {
	r.q.mu.Lock()
	defer r.q.mu.Unlock()
	r.window = window
	r.q.wakeOne()
}

func (r *receiver) Stop() {
	r.q.mu.Lock()
	defer r.q.mu.Unlock()
	r.stopped = true
}

func (r *receiver) Context() context.Context { return r.ctx }

func (r *receiver) Close(context.Context) error {
	r.q.mu.Lock()
	r.end(driver.ErrClosed)
	r.q.mu.Unlock()
	r.onClose()
	return nil
}

// end hands back what the receiver holds. q.mu is held.
func (r *receiver) end(cause error) {
	q := r.q
	r.cancel(cause)
	for _, e := range r.hand.empty() {
		q.giveBack(e)
	}
	q.wakeAll()
	q.receivers = slices.DeleteFunc(q.receivers, func(other *receiver) bool { return other == r })
}
