package rabbit

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"maps"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/ferry/ferry/messaging/driver"
	"github.com/ferry/ferry/rabbit/internal/bind"
)

var errReceiverClosed = errors.New("rabbitmq: the receiver is closed")

// A receiver is one channel's deliveries from one queue. Its methods only note
// what is wanted; a [session] does the talking.
type receiver struct {
	conn  *conn
	lane  driver.Queue
	mode  driver.ReceiveMode
	queue string
	graph bind.Graph
	args  amqp.Table // of basic.consume
	// steady is set when the consumer must be neither replaced nor cancelled,
	// since that would lose its place or let another overtake it.
	steady bool

	ctx  context.Context
	end  context.CancelCauseFunc
	done chan struct{} // closed once the channel is
	err  error         // what kept the last outcomes from the broker; set before done is closed

	work, arrived, room chan struct{} // wake the session, Next, and a pump that is held back

	mu       sync.Mutex
	ledger   ledger
	buffer   []driver.Delivery // from head on, what Next has not returned
	head     int
	bytes    int
	meanSize int
	window   int
	// ceiling, unless zero, stands in for a window of more bytes than the buffer holds.
	ceiling int
	// flushAt is the number of verdicts that are sent without waiting for more.
	flushAt                   int
	retune                    bool // the window has changed
	starved                   bool // Next is waiting
	stopped, closing, drained bool
}

func (c *conn) Receive(ctx context.Context, q driver.Queue, opts driver.ReceiveOptions) (driver.Receiver, error) {
	r := c.newReceiver(q, opts)
	s := q.Subscription
	var err error
	if r.graph, err = graphOf(s, roleRoute); err != nil {
		return nil, err
	}
	r.steady = s.Ordered && q.Lane == driver.Main && opts.Mode == driver.Stream
	if err := r.start(ctx); err != nil {
		return nil, err
	}
	return r, nil
}

func (c *conn) newReceiver(q driver.Queue, opts driver.ReceiveOptions) *receiver {
	r := &receiver{
		conn: c, lane: q, mode: opts.Mode, queue: queueName(q), window: opts.Window, flushAt: 1, done: make(chan struct{}),
		work: make(chan struct{}, 1), arrived: make(chan struct{}, 1), room: make(chan struct{}, 1),
	}
	r.ctx, r.end = context.WithCancelCause(context.Background())
	return r
}

// start returns once the broker has accepted the consumer.
func (r *receiver) start(ctx context.Context) error {
	if err := r.conn.interrupted(ctx); err != nil {
		return err
	}
	started := make(chan struct{})
	if !r.conn.spawn(func() { (&session{receiver: r}).run(started) }) {
		return errClosed
	}
	select {
	case <-started:
	case <-ctx.Done():
		r.end(ctx.Err())
	case <-r.ctx.Done():
	}
	return context.Cause(r.ctx)
}

// declarePrivate makes an ephemeral subscription's queue. The broker deletes it
// with the link, and then each exchange that has nothing left to route to.
func (r *receiver) declarePrivate(l *link, ch *amqp.Channel) error {
	s, id := r.lane.Subscription, rand.Text()[:16]
	r.queue = s.Derived(id)
	g, err := compile(s, id+"-", bind.Destination{Name: r.queue})
	if err != nil {
		return err
	}
	// A failure must come before there is an exchange that no binding would take with it.
	if err := ch.ExchangeDeclarePassive(exchangeOf(s.Topic).Name, "", false, false, false, false, nil); err != nil {
		return err
	}
	args := amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic}
	maps.Copy(args, ownArgs(s))
	if _, err := ch.QueueDeclare(r.queue, false, false, true, false, argsFor(l.Properties, args)); err != nil {
		return err
	}
	for _, e := range g.Exchanges {
		if err := ch.ExchangeDeclare(e.Name, e.Type, false, true, true, false, nil); err != nil {
			return err
		}
	}
	for _, b := range g.Bindings {
		if err := addBinding(ch, b); err != nil {
			return err
		}
	}
	return nil
}

// accept takes in a delivery, and reports whether the buffer is now over its
// bound. A prefetch counts only messages, so with shed set, what finds the
// buffer full is handed back and the window is lowered.
func (r *receiver) accept(d *amqp.Delivery, shed bool) (full bool) {
	var in driver.Delivery
	decode(&in, d, r.lane.Lane)
	// What comes through the default exchange was sent to this queue by name.
	in.Routed = d.Exchange == "" || r.graph.ExactFor(d.Headers)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.ledger.add(d.DeliveryTag)
	r.meanSize += (in.Bytes - r.meanSize) / 8
	switch {
	case r.stopped || r.closing: // it goes back with the channel
		return false
	case shed && r.bytes >= driver.MaxBufferBytes:
		r.ledger.decide(d.DeliveryTag, requeue)
		r.ceiling, r.retune = r.ledger.held(), true
		signal(r.work)
		return false
	case r.ceiling > 0 && r.meanSize*r.window < driver.MaxBufferBytes:
		r.ceiling, r.retune = 0, true
		signal(r.work)
	}
	if r.head > len(r.buffer)/2 {
		n := copy(r.buffer, r.buffer[r.head:])
		clear(r.buffer[n:])
		r.buffer, r.head = r.buffer[:n], 0
	}
	r.buffer, r.bytes = append(r.buffer, in), r.bytes+in.Bytes
	if r.mode == driver.Once {
		signal(r.work)
	} else if r.starved {
		r.starved = false
		signal(r.arrived)
	}
	return r.bytes >= driver.MaxBufferBytes
}

func (r *receiver) Next(ctx context.Context, buf []driver.Delivery) (int, error) {
	for {
		if r.ctx.Err() != nil {
			return 0, context.Cause(r.ctx)
		}
		if n, err := r.take(buf); n > 0 || err != nil {
			return n, err
		}
		select {
		case <-r.arrived:
		case <-r.ctx.Done():
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

func (r *receiver) take(buf []driver.Delivery) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mode == driver.Once && !r.drained {
		return 0, nil
	}
	n := copy(buf, r.buffer[r.head:])
	if r.bytes >= driver.MaxBufferBytes {
		signal(r.room)
	}
	for i := range n {
		r.bytes -= buf[i].Bytes
	}
	clear(r.buffer[r.head : r.head+n])
	r.head += n
	if r.starved = n == 0; r.starved && r.mode == driver.Scan {
		if r.drained {
			return 0, io.EOF
		}
		signal(r.work)
	}
	return n, nil
}

func (r *receiver) Settle(receipt driver.Receipt, o driver.Outcome) {
	s, v := r.lane.Subscription, ack
	switch o {
	case driver.Release:
		v = requeue
	case driver.Bury:
		// Only a queue whose arguments Provision has checked is sure to keep it.
		if v = reject; !r.conn.topology.Provision || s.Ephemeral || !movesSafely(s) || r.mode == driver.Scan {
			r.conn.log.Warn("a message too large to copy stays unacked, as RabbitMQ might lose it on the way to the dead letters", "queue", r.queue)
			return
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	// Closing the channel hands messages back in order, and to someone else.
	if v == requeue && (r.mode == driver.Scan || r.steady && r.stopped) {
		return
	}
	r.ledger.decide(uint64(receipt), v)
	if n := r.ledger.decided; n == 1 || n >= r.flushAt {
		signal(r.work)
	}
}

func (r *receiver) Resize(window int) {
	r.update(func() { r.window, r.retune = window, true })
}

func (r *receiver) Stop() { r.update(func() { r.stopped = true }) }

func (r *receiver) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
	signal(r.work)
	signal(r.room)
}

func (r *receiver) Context() context.Context { return r.ctx }

func (r *receiver) Close(ctx context.Context) error {
	r.update(func() { r.closing = true })
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		r.end(errReceiverClosed)
		return ctx.Err()
	}
}
