package messaging

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ferry/ferry/messaging/driver"
)

// A call is one run of a handler. It is also the handler's context, and makes
// the timer for its deadline only if the handler asks for Done or Err, since that
// timer would cost more than all else that Ferry does for a message.
type call struct {
	parent   context.Context
	deadline time.Time

	timer    atomic.Pointer[callTimer]
	delivery Delivery // here to share the allocation
}

type callTimer struct {
	ctx    context.Context
	cancel context.CancelFunc
}

// untimed is the timer of a call that ended without one.
var untimed = new(callTimer)

func (c *call) Deadline() (time.Time, bool) { return c.deadline, true }
func (c *call) Done() <-chan struct{}       { return c.timed().Done() }
func (c *call) Err() error                  { return c.timed().Err() }

func (c *call) Value(key any) any {
	if t := c.timer.Load(); t != nil && t != untimed {
		return t.ctx.Value(key) // which lets contexts derived from this one attach without a goroutine
	}
	return c.parent.Value(key)
}

func (c *call) timed() context.Context {
	for {
		old := c.timer.Load()
		if old != nil && old != untimed {
			return old.ctx
		}
		t := new(callTimer)
		t.ctx, t.cancel = context.WithDeadline(c.parent, c.deadline)
		if old == untimed {
			t.cancel()
		}
		if !c.timer.CompareAndSwap(old, t) {
			t.cancel()
		}
	}
}

func (c *call) end() {
	if !c.timer.CompareAndSwap(nil, untimed) {
		c.timer.Load().cancel()
	}
}

// A runner calls a handler for one goroutine, and keeps the buffers that this needs.
type runner struct {
	s         *subscription
	one       Handler
	many      BatchHandler
	originals []original

	// err and took are the last run's. They are set even if the handler ends the goroutine.
	err  error
	took time.Duration
}

var errGoexit = errors.New("the handler ended its goroutine")

// run calls the handler on msgs. After a failure they are as they were before, whatever the handler changed.
func (r *runner) run(ctx context.Context, msgs []*driver.Message, now time.Time) {
	s := r.s
	r.originals = slices.Grow(r.originals[:0], len(msgs))[:len(msgs)]
	for i, m := range msgs {
		r.originals[i].save(m)
	}
	if r.many == nil && s.bus.telemetry.mayCarryTrace(r.originals[0].headers) {
		ctx = s.bus.telemetry.extract(ctx, msgs[0].Headers)
	}
	ctx, observed := s.bus.telemetry.startProcess(ctx, s.processes, msgs, r.many != nil, now)
	c := &call{parent: ctx, deadline: now.Add(s.Timeout)}

	r.err = errGoexit
	defer func() {
		if value := recover(); value != nil {
			r.err = fmt.Errorf("panic: %v", value)
			// The value stays out of the log, since it may quote the body.
			s.panicLog.Do(func() { s.log.Error("ferry: a handler panicked", "stack", string(debug.Stack())) })
		}
		c.end()
		r.took = time.Since(now)
		for i, m := range msgs {
			if r.errorOf(i) != nil {
				r.originals[i].restore(m)
			}
			r.originals[i].reset()
		}
		observed.end(ctx, r.err)
	}()
	if r.many == nil {
		s.deliver(&c.delivery, msgs[0])
		r.err = r.one(c, &c.delivery)
		probe(r.err)
		return
	}
	deliveries, batch := make([]Delivery, len(msgs)), make([]*Delivery, len(msgs))
	for i, m := range msgs {
		batch[i] = &deliveries[i]
		s.deliver(batch[i], m)
	}
	r.err = checkBatchError(r.many(c, batch), batch, deliveries)
	for i := range msgs {
		probe(r.errorOf(i))
	}
}

// probe calls an error's methods while a panic still counts as the handler's, since those of a nil pointer may panic.
func probe(err error) {
	if err != nil {
		_, _ = err.Error(), errors.Is(err, errGoexit)
	}
}

// asBatchError finds a BatchError that is all there is to err. Another error beside it fails the whole batch.
func asBatchError(err error) (BatchError, bool) {
	switch e := err.(type) { //nolint:errorlint // errors.As would pass over the other error
	case BatchError:
		return e, true
	case interface{ Unwrap() error }:
		return asBatchError(e.Unwrap())
	case interface{ Unwrap() []error }:
		if joined := e.Unwrap(); len(joined) == 1 {
			return asBatchError(joined[0])
		}
	}
	return nil, false
}

// checkBatchError fails the whole batch when an index is wrong or in doubt, so that a slip acks nothing.
func checkBatchError(err error, batch []*Delivery, given []Delivery) error {
	failures, ok := asBatchError(err)
	if ok && len(failures) == 0 {
		return nil
	}
	for i := range failures {
		switch {
		case i < 0 || i >= len(batch):
			return fmt.Errorf("the BatchError has the index %d, but the batch has %d messages", i, len(batch))
		case batch[i] != &given[i]:
			return fmt.Errorf("the BatchError has the index %d, but the handler has reordered the batch; leave the slice as it came", i)
		}
	}
	return err
}

// errorOf returns the last run's error for one of its messages.
func (r *runner) errorOf(i int) error {
	if r.err != nil && r.many != nil {
		if failures, ok := asBatchError(r.err); ok {
			return failures[i]
		}
	}
	return r.err
}
