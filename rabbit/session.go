package rabbit

import (
	"cmp"
	"context"
	"errors"
	"math"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/ferry/ferry/messaging/driver"
)

const (
	// linger is how long a verdict waits for others to share its frame. To a quorum
	// queue each frame is a write to its log.
	linger = 10 * time.Millisecond
	// lull is about the time that such a write takes. A lone verdict that comes
	// later goes at once, while the queue is idle, and so delays no next message.
	lull = time.Millisecond
	// settleTime is how long a consumer with a reduced prefetch lasts at least.
	settleTime = 250 * time.Millisecond
	// holdBack bounds a pause in reading. The broker drops a link that takes nothing for 30 s.
	holdBack = 10 * time.Second
	// busyNotices is half of what a channel lets be on its way to a quorum queue.
	busyNotices = 16
)

// A session is the one goroutine that makes a receiver's calls to the broker.
type session struct {
	*receiver
	ch *amqp.Channel
	// own is the link of a receiver that shares none: one that must be able to
	// stop reading, or whose queue goes with it.
	own *link

	consumers int
	prefetch  int           // of the current consumer; zero when there is none
	pumped    chan struct{} // closed when its deliveries end
	inherited uint64        // the last tag of the consumers before it
	recheck   <-chan time.Time

	notices  []notice
	sent     int
	lastSent time.Time
	scan     scan
}

func (s *session) run(started chan<- struct{}) {
	defer close(s.done)
	err := s.open()
	if err == nil {
		close(started)
		err = s.serve()
	}
	s.err = s.conn.classify(err)
	s.end(cmp.Or(s.err, errReceiverClosed))
	if s.own != nil {
		s.own.shut()
	} else if s.ch != nil {
		_ = s.ch.Close() // after a failure, which s.err tells
	}
	s.update(func() { s.closing, s.buffer, s.head = true, nil, 0 })
}

func (s *session) open() (err error) {
	ephemeral := s.lane.Subscription.Ephemeral
	if s.steady || ephemeral || s.mode == driver.Scan {
		if s.own, err = s.conn.dial(s.ctx, "consume"); err != nil {
			return err
		}
		s.ch, err = s.own.Channel()
	} else {
		s.ch, err = s.conn.sharedChannel()
	}
	if err != nil {
		return err
	}
	if !s.watch() {
		return errClosed
	}
	if ephemeral {
		if err := s.declarePrivate(s.own, s.ch); err != nil {
			return err
		}
	}
	if s.mode == driver.Scan {
		s.scan.left = math.MaxInt
		return s.recount()
	}
	return s.consume(s.window)
}

// watch ends the receiver as soon as the broker ends its channel or consumer.
func (s *session) watch() bool {
	closes, cancels := s.ch.NotifyClose(make(chan *amqp.Error, 1)), s.ch.NotifyCancel(make(chan string, 1))
	return s.conn.spawn(func() {
		for range cancels {
			s.end(driver.Errorf(driver.ErrNotFound, "rabbitmq: the broker cancelled the consumer of %q, as it does when a queue is deleted", s.lane.Resource()))
		}
		if cause := <-closes; cause != nil {
			s.end(s.conn.classify(cause))
		} else if s.conn.life.Err() != nil {
			s.end(errClosed)
		}
	})
}

func (s *session) serve() error {
	if s.own != nil { // frees a call that waits on a silent broker
		defer context.AfterFunc(s.ctx, s.own.abort)()
	}
	timer := time.NewTimer(linger)
	defer timer.Stop()
	lingering := true
	for {
		due := false
		select {
		case <-s.work:
		case <-timer.C:
			lingering, due = false, true
		case <-s.recheck:
			s.recheck = nil
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		}
		s.mu.Lock()
		closing, decided, spare := s.closing, s.ledger.decided, s.flushAt
		alone := decided == 1 && s.ledger.held() == 0
		s.mu.Unlock()
		if closing {
			return s.finish()
		}
		// The consumer changes first, or what is handed back would come straight back to it.
		if err := s.steer(); err != nil {
			return err
		}
		if due || alone && time.Since(s.lastSent) > lull {
			spare = 0
		} else if !lingering && decided > 0 {
			lingering = true
			timer.Reset(linger)
		}
		if decided >= spare {
			if err := s.flush(spare); err != nil {
				return err
			}
		}
	}
}

// steer gives the channel the consumer that the receiver needs now, or none.
func (s *session) steer() error {
	s.mu.Lock()
	stopped, starved, waiting := s.stopped, s.starved, len(s.buffer) > s.head
	retune, allowed := s.retune, s.allowance()
	s.mu.Unlock()
	switch {
	case s.steady:
		return nil
	case stopped:
		return s.cancel()
	case s.mode == driver.Scan:
		if starved {
			return s.scanRound()
		}
	case s.mode == driver.Once:
		if waiting && s.prefetch > 0 {
			defer signal(s.arrived)
			defer s.update(func() { s.drained = true })
			return s.cancel()
		}
	case retune, allowed > 0 && s.prefetch == 0:
		return s.replace()
	case allowed > s.prefetch && s.recheck == nil:
		return s.replace()
	}
	return nil
}

// allowance is the prefetch that keeps to the window, beside what earlier consumers left. It needs mu.
func (s *session) allowance() int {
	return min(s.window, cmp.Or(s.ceiling, s.window)) - s.ledger.upTo(s.inherited)
}

// replace changes the prefetch, which for a live consumer is fixed.
func (s *session) replace() error {
	if err := s.cancel(); err != nil {
		return err
	}
	if err := s.flush(0); err != nil {
		return err
	}
	s.mu.Lock()
	s.inherited, s.retune, s.flushAt = s.ledger.last, false, 1
	allowed := s.allowance()
	s.mu.Unlock()
	if s.recheck = time.After(settleTime); allowed <= 0 {
		return nil
	}
	return s.consume(allowed)
}

func (s *session) tag() string { return "ferry-" + strconv.Itoa(s.consumers) }

func (s *session) consume(prefetch int) error {
	if err := s.ch.Qos(prefetch, 0, false); err != nil {
		return err
	}
	s.consumers++
	deliveries, err := s.ch.Consume(s.queue, s.tag(), false, false, false, false, s.args)
	if err != nil {
		return err
	}
	pumped := make(chan struct{})
	if !s.conn.spawn(func() { defer close(pumped); s.pump(deliveries) }) {
		return errClosed
	}
	s.prefetch, s.pumped = prefetch, pumped
	s.update(func() { s.flushAt = max(1, prefetch/4) })
	return nil
}

// cancel returns once all that the consumer was sent is in the buffer.
func (s *session) cancel() error {
	if s.prefetch == 0 {
		return nil
	}
	s.prefetch = 0
	if err := s.ch.Cancel(s.tag(), false); err != nil {
		return err
	}
	<-s.pumped
	return nil
}

// pump empties the client's buffer, which has no bound, into the receiver's.
func (s *session) pump(deliveries <-chan amqp.Delivery) {
	for d := range deliveries {
		if full := s.accept(&d, s.own == nil); full && s.own != nil {
			s.waitForRoom()
		}
		if s.mode == driver.Scan {
			s.scan.count()
		}
	}
}

// waitForRoom stops reading the link, which slows the broker and reorders nothing.
func (s *session) waitForRoom() {
	s.own.socket.gate.Lock()
	defer s.own.socket.gate.Unlock()
	timeout := time.After(holdBack)
	for {
		s.mu.Lock()
		full := s.bytes >= driver.MaxBufferBytes && !s.stopped && !s.closing
		s.mu.Unlock()
		if !full {
			return
		}
		select {
		case <-s.room:
		case <-timeout:
			return
		case <-s.ctx.Done():
			return
		case <-s.conn.life.Done():
			return
		}
	}
}

// flush tells the broker the verdicts, but for fewer than spare that would each need a frame.
func (s *session) flush(spare int) error {
	s.mu.Lock()
	s.notices = s.ledger.take(s.notices[:0], spare)
	s.mu.Unlock()
	for _, n := range s.notices {
		var err error
		if n.verdict == ack {
			err = s.ch.Ack(n.tag, n.multiple)
		} else {
			err = s.ch.Nack(n.tag, n.multiple, n.verdict == requeue)
		}
		if err != nil {
			return err
		}
	}
	if len(s.notices) > 0 {
		s.sent, s.lastSent = s.sent+len(s.notices), time.Now()
		if s.inherited > 0 {
			s.widen()
		}
	}
	return nil
}

// widen has steer look again if earlier consumers now hold less.
func (s *session) widen() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.allowance() > s.prefetch {
		signal(s.work)
	}
}

// finish sends the last verdicts, and closes the channel to hand back the rest.
func (s *session) finish() error {
	if !s.steady {
		if err := s.cancel(); err != nil {
			return err
		}
	}
	s.mu.Lock()
	s.ledger.forget(requeue)
	s.mu.Unlock()
	if err := s.flush(0); err != nil {
		return err
	}
	if s.mode == driver.Scan {
		return s.finishScan()
	}
	if s.sent > busyNotices && time.Since(s.lastSent) < holdBack {
		if err := s.barrier(); err != nil {
			return err
		}
	}
	return s.closeChannel()
}

// barrier returns once the queue has applied the verdicts. A channel holds back
// what a busy quorum queue has no room for, and drops that when it closes. No
// call asks for this, but the queue answers a new consumer in turn.
func (s *session) barrier() error {
	if s.args[argStreamOffset] != nil {
		return nil
	}
	if err := s.ch.Qos(1, 0, false); err != nil {
		return err
	}
	_, err := s.ch.Consume(s.queue, "ferry-last", false, false, false, false, amqp.Table{"x-priority": int32(-1)})
	return err
}

func (s *session) closeChannel() error {
	if s.ch.IsClosed() {
		return errors.Join(amqp.ErrClosed, context.Cause(s.ctx))
	}
	return s.ch.Close()
}
