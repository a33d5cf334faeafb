package gcppubsub

import (
	"cmp"
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ferry/ferry/gcppubsub/internal/wire"
	"github.com/ferry/ferry/messaging/driver"
)

// receiver implements driver.Receiver over the one or two subscriptions that
// hold a queue's messages.
//
// Fetchers (fetch.go) put what arrives under a lease, and into ready or, if it
// is not due, aside (park.go). The keeper (keeper.go) sends every ack, release
// and renewal, so that a renewal never overtakes a release.
type receiver struct {
	conn    *conn
	link    *link
	queue   driver.Queue
	mode    driver.ReceiveMode
	ordered bool
	sources []*source
	// id tells Pub/Sub that a new stream continues the last one.
	id string

	// session ends when the receipts are void, and fetching at Stop.
	session      context.Context
	end          context.CancelCauseFunc
	fetching     context.Context
	stopFetching context.CancelFunc

	// arrived wakes Next, and work the keeper, which urgent keeps from lingering.
	arrived, work, urgent chan struct{}
	closing, kept         chan struct{}
	closeOnce             sync.Once
	// keepErr is why the keeper gave up; it is set before kept is closed.
	keepErr error
	// tasks counts the fetchers and burials.
	tasks sync.WaitGroup

	mu sync.Mutex
	// drained wakes a stream that waits for room in ready.
	drained *sync.Cond
	window  int
	// out counts what Next has returned and the core has not settled.
	out        int
	leases     map[driver.Receipt]lease
	last       driver.Receipt
	ready      fifo
	readyBytes int
	// asideCount and asideBytes measure the messages that wait on timers.
	asideCount, asideBytes int
	pending                map[errand][]string
	fetchers               int
	stopped, closed        bool
	// failure is a fetcher's error, until Next reports it.
	failure error
	scan    *scan
}

// A source is one subscription that a receiver takes from.
type source struct {
	name, doing string
	// trust applies to what a user's topic routes; copies is set on the other sources.
	trust  trust
	copies bool
	// optional is set when the subscription may be missing: that of the retries,
	// on resources that others made.
	optional bool
	streams  bool

	// held counts the messages in ready or with the core, and asked those that pulls may yet bring.
	held, asked, pulls int
	stream             *stream
	// spilled suspends streaming while there is more than the window holds.
	spilled bool
	// overSince is when held last rose above the window, or zero.
	overSince time.Time
	// resting suspends fetching after a failure, until Next is called again.
	resting bool
	// These describe the last pull, to size and time the next.
	lastCount, lastParked, lastMeanBytes int
	idle                                 time.Duration
}

// A lease is the receiver's hold on one message.
type lease struct {
	source *source
	ackID  string
	// expires is when Pub/Sub takes the message back, unless it is renewed.
	expires time.Time
	// fields and body are the message as it came, for Bury.
	fields string
	body   []byte
	// timer is set while the message waits aside.
	timer *time.Timer
}

func (c *conn) Receive(ctx context.Context, q driver.Queue, opts driver.ReceiveOptions) (driver.Receiver, error) {
	s := q.Subscription
	if pushed(s) && q.Lane == driver.Main {
		return nil, &driver.FieldError{
			Kind: driver.ErrUnsupported,
			Path: s.Path("gcppubsub", "push"),
			Msg:  "is set, so Pub/Sub posts these messages and they cannot be fetched; serve them with package gcppubsub/push, or remove it",
		}
	}
	r, err := c.newReceiver(q, opts, c.sourcesOf(q, opts.Mode))
	if err != nil {
		return nil, err
	}
	if err := r.start(ctx); err != nil {
		// An ephemeral subscription may have been made all the same, and ctx may have ended.
		c.spawn(func() {
			ctx, cancel := context.WithTimeout(c.ctx, errandTimeout)
			defer cancel()
			_ = r.Close(ctx) // if this fails too, the subscription expires
		})
		return nil, err
	}
	return r, nil
}

func (c *conn) sourcesOf(q driver.Queue, mode driver.ReceiveMode) []*source {
	if q.Lane > driver.High {
		return []*source{{name: c.subscriptionName(q), copies: true}}
	}
	routed := &source{
		name:    c.subscriptionName(q),
		trust:   c.trustIn(q),
		streams: mode == driver.Stream && c.topology.GCPPubSub.Receive != "pull",
	}
	if q.Subscription.Ephemeral {
		return []*source{routed}
	}
	// Retries are pulled: a stream would count the parked ones against its limit.
	_, retries := c.inlet(q)
	return []*source{routed, {name: retries, copies: true, optional: !c.topology.Provision}}
}

func (c *conn) newReceiver(q driver.Queue, opts driver.ReceiveOptions, sources []*source) (*receiver, error) {
	r := &receiver{
		conn:    c,
		queue:   q,
		mode:    opts.Mode,
		ordered: q.Subscription.Ordered && q.Lane == driver.Main,
		sources: sources,
		id:      strings.ToLower(rand.Text()[:16]),
		arrived: make(chan struct{}, 1),
		work:    make(chan struct{}, 1),
		urgent:  make(chan struct{}, 1),
		closing: make(chan struct{}),
		kept:    make(chan struct{}),
		window:  opts.Window,
		leases:  map[driver.Receipt]lease{},
		pending: map[errand][]string{},
	}
	r.drained = sync.NewCond(&r.mu)
	if r.mode == driver.Scan {
		r.scan = &scan{began: time.Now(), seen: map[string]driver.Receipt{}}
	}
	if q.Subscription.Ephemeral {
		sources[0].name = c.ephemeral(q, r.id).Name
	}
	for _, s := range sources {
		s.doing = "receiving from " + c.describe(s.name)
	}
	r.session, r.end = context.WithCancelCause(c.ctx)
	r.fetching, r.stopFetching = context.WithCancel(r.session)
	if err := c.attach(r); err != nil {
		r.end(err)
		return nil, err
	}
	c.spawn(r.keep)
	return r, nil
}

func (r *receiver) start(ctx context.Context) error {
	c, first := r.conn, r.sources[0]
	switch {
	case r.queue.Subscription.Ephemeral:
		_, err := c.subscriptions.CreateSubscription(ctx, c.ephemeral(r.queue, r.id), patiently...)
		if err != nil {
			return c.fail(ctx, err, "creating "+c.describe(first.name))
		}
	case r.mode != driver.Once: // whose one pull tells as much
		// A stream reports a missing subscription only later.
		if err := probe(ctx, r.link.client, first.name); err != nil {
			return r.explain(ctx, first, err)
		}
	}
	if r.mode == driver.Stream {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.fetchAll()
	}
	return nil
}

// explain classifies the failure of a call on s.
func (r *receiver) explain(ctx context.Context, s *source, err error) error {
	c := r.conn
	// To an account with rights on one subscription, any other is forbidden, made or not.
	switch forbidden := status.Code(err) == codes.PermissionDenied; {
	case forbidden && r.queue.Lane == driver.Suspect && !c.topology.Provision:
		return driver.Errorf(driver.ErrNotFound, "%s: %w", s.doing, err)
	case forbidden && s.optional:
		if _, logged := c.unread.LoadOrStore(s.name, true); !logged {
			c.log.Warn("ferry: this account may not read the subscription of retries; if that exists, they wait there until it has roles/pubsub.subscriber on it", "subscription", s.name)
		}
	}
	return c.fail(ctx, err, s.doing)
}

func (r *receiver) Context() context.Context { return r.session }

func (r *receiver) Next(ctx context.Context, buf []driver.Delivery) (int, error) {
	if r.session.Err() != nil {
		return 0, context.Cause(r.session)
	}
	switch r.mode {
	case driver.Scan:
		return r.nextScanned(ctx, buf)
	case driver.Once:
		return r.nextOnce(ctx, buf)
	}
	return r.await(ctx, buf)
}

func (r *receiver) await(ctx context.Context, buf []driver.Delivery) (int, error) {
	for {
		r.mu.Lock()
		n, err := 0, r.failure
		if r.failure = nil; err == nil {
			n = r.take(buf[:min(len(buf), max(r.window-r.out, 0))])
			r.out += n
			if r.mode == driver.Stream {
				r.fetchAll()
			}
		}
		r.mu.Unlock()
		if n > 0 || err != nil {
			return n, err
		}
		select {
		case <-r.arrived:
		case <-ctx.Done():
			return 0, ctx.Err()
		case <-r.session.Done():
			return 0, context.Cause(r.session)
		}
	}
}

// take moves deliveries from ready to buf. The caller holds mu.
func (r *receiver) take(buf []driver.Delivery) int {
	n := 0
	for ; n < len(buf) && r.ready.len() > 0; n++ {
		e := r.ready.front()
		buf[n] = e.Delivery
		r.readyBytes -= e.Bytes
		r.ready.pop()
	}
	if n > 0 {
		r.drained.Broadcast()
	}
	return n
}

// admit leases the messages that s has delivered for the given time, and
// returns how many are not due. The caller holds mu.
func (r *receiver) admit(s *source, msgs []wire.Received, leased time.Duration) (parked int) {
	if len(r.leases) == 0 {
		signal(r.work) // the keeper sleeps while there is nothing to renew
	}
	now := time.Now()
	for i := range msgs {
		m := &msgs[i]
		switch {
		case r.conn.emulated && !s.copies && r.queue.Subscription.Priority && m.HighPriority != (r.queue.Lane == driver.High):
			r.order(errand{s, acknowledge}, m.AckID) // the emulator gives both lanes everything
			continue
		case r.stopped && !r.ordered:
			r.order(errand{s, release}, m.AckID)
			continue
		}
		l := lease{source: s, ackID: m.AckID, expires: now.Add(leased)}
		if r.scan != nil {
			if r.repeated(m, l) {
				continue
			}
		} else {
			l.fields, l.body = m.Fields, m.Body
		}
		r.last++
		e := entry{Delivery: r.deliveryOf(s, m), source: s}
		if r.parks(s, m) {
			if wait := m.NotBefore.Sub(now); wait > 0 && r.park(&e, l, m.Attempt, wait) {
				parked++
				continue
			}
		}
		r.leases[e.Receipt] = l
		r.offer(&e)
	}
	return parked
}

func (r *receiver) deliveryOf(s *source, m *wire.Received) driver.Delivery {
	d := driver.Delivery{Message: m.Message, Receipt: r.last, Redeliveries: max(m.Attempt-1, 0), Routed: s.trust.covers(m.Marked)}
	d.Bytes = len(m.Fields) + len(m.Body)
	switch {
	case r.parks(s, m) && m.NotBefore.Sub(m.StoredAt) > holdLimit:
		d.Redeliveries = max(d.Redeliveries-1, 0) // the return from parking
	case r.queue.Lane == driver.Dead && m.Forwarded:
		d.Death = &driver.Death{Reason: driver.ReasonCrashed, Error: "Pub/Sub's dead-letter policy moved it: no delivery was ever settled", At: m.StoredAt}
	case r.queue.Lane == driver.Dead && m.Death == nil:
		d.Death = &driver.Death{Reason: driver.ReasonExhausted, Error: "the message failed, and was too large for the error to be added", At: m.StoredAt}
	}
	return d
}

// offer makes a leased message available to Next. The caller holds mu.
func (r *receiver) offer(e *entry) {
	r.ready.push(e)
	r.readyBytes += e.Bytes
	e.source.held++
	if r.ready.len() == 1 {
		signal(r.arrived)
	}
}

func (r *receiver) Settle(receipt driver.Receipt, o driver.Outcome) {
	r.mu.Lock()
	defer r.mu.Unlock()
	l, ok := r.leases[receipt]
	if !ok || r.session.Err() != nil {
		return
	}
	if r.scan == nil {
		l.source.held--
		if r.out--; r.ready.len() > 0 {
			signal(r.arrived)
		}
		if r.mode == driver.Stream {
			r.fetch(l.source)
		}
	}
	switch {
	case o == driver.Ack:
		r.finish(receipt, acknowledge)
	case r.scan != nil, r.ordered && r.stopped:
		// Held until Close, or it would come back to this receiver.
	case o == driver.Bury && !r.closed:
		r.tasks.Go(func() { r.bury(receipt, l) })
	default:
		r.finish(receipt, release)
	}
}

func (r *receiver) Resize(window int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if window == r.window {
		return
	}
	r.window = window
	signal(r.arrived)
	for _, s := range r.sources {
		r.hangUp(s) // only a stream's first request can set its limit
	}
	if r.mode == driver.Stream {
		r.fetchAll()
	}
}

func (r *receiver) Stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
	if r.ordered {
		return // Pub/Sub ties a key to the stream, so that stays open until Close
	}
	r.stopFetchers()
	for r.ready.len() > 0 {
		r.giveBack(r.ready.front())
		r.ready.pop()
	}
}

func (r *receiver) stopFetchers() {
	r.stopFetching()
	for _, s := range r.sources {
		r.hangUp(s)
	}
}

// giveBack releases a message that is leaving ready. The caller holds mu.
func (r *receiver) giveBack(e *entry) {
	e.source.held--
	r.readyBytes -= e.Bytes
	r.finish(e.Receipt, release)
}

func (r *receiver) Close(ctx context.Context) (err error) {
	r.closeOnce.Do(func() { err = r.close(ctx) })
	return err
}

func (r *receiver) close(ctx context.Context) error {
	c := r.conn
	defer c.detach(r)
	defer r.end(errClosed)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	defer context.AfterFunc(ctx, func() { r.end(errClosed) })()

	r.mu.Lock()
	r.stopped, r.closed = true, true
	r.stopFetchers()
	r.mu.Unlock()
	r.tasks.Wait()

	r.mu.Lock()
	r.releaseAll()
	r.mu.Unlock()
	close(r.closing)
	<-r.kept
	if r.queue.Subscription.Ephemeral {
		return c.delete(ctx, r.sources[0].name)
	}
	for _, s := range r.sources {
		if len(r.pending[errand{s, acknowledge}]) > 0 {
			return cmp.Or(ctx.Err(), context.Cause(r.session), r.keepErr)
		}
	}
	if r.keepErr == nil && len(r.pending) > 0 {
		return ctx.Err()
	}
	return r.keepErr
}

func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
